"""The user's own DistributedDataParallel, and FSDP2."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

import internals
import onward
import toy
from commands import cli, status
from processes import call, die, rank, together
from runs import assert_same_run, checkpoint, manifest, metrics, starts, tensors
from trainer.toy import Toy
from trainer.toy import train as train_task


def net():
    onward.seed(0)
    return nn.Sequential(
        nn.Linear(3, 31), nn.LayerNorm(31), nn.Dropout(0.1), nn.Linear(31, 67), nn.Linear(67, 1)
    )


def wrapped(folder, kill_at=None, track="wrapper", keep_hook=True):
    dist.init_process_group("gloo")
    model = nn.Sequential(nn.Unflatten(1, (1, 3)), nn.BatchNorm1d(1), nn.Flatten(), net())
    if track == "fsdp":
        from torch.distributed.fsdp import fully_shard

        wrapper = fully_shard(model)
    else:
        wrapper = DistributedDataParallel(model, bucket_cap_mb=0.001)
    if not keep_hook:
        wrapper.register_comm_hook = lambda *_: None
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    seen, data = [], list(zip(toy.rows(20), range(20), strict=True))  # the last batch has two examples
    with onward.Run(
        folder, model=model if track == "bare" else wrapper, optimizer=optimizer, save_every=2
    ) as run:
        for inputs, ids in run.batches(data, 9, epochs=3):
            loss = wrapper(inputs).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.state["sum"] = run.state.get("sum", 0) + loss.item()
            run.log(loss=loss, ids=ids.tolist())
            seen.append(ids.tolist())
            if run.step == kill_at:
                internals.settle(run)
                die()
    dist.destroy_process_group()
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("track", ["wrapper", "bare", "fsdp"])
def test_a_wrapped_model_resumes_exactly_on_three_processes(track):
    shares = [outcome.value for outcome in together(3, wrapped, "whole", track=track).ok()]
    for kill_at in (3, 4):
        together(3, wrapped, "run", kill_at, track).killed()
    together(3, wrapped, "run", track=track).ok()

    assert starts("run") == [0, 2, 4]
    assert_same_run("run", "whole")
    assert [[len(ids) for ids in share[:3]] for share in shares] == [[3, 3, 1]] * 3
    assert sorted(index for row in metrics("run")[:3] for index in row["ids"]) == list(range(20))
    assert ("model", "3.0.weight") in tensors("run")
    assert "module." not in (checkpoint("run", 9) / "manifest.json").read_text()


@pytest.mark.slow
def test_without_the_ordered_sum_ddp_would_not_resume_exactly():
    together(3, wrapped, "run", 3, keep_hook=False).killed()

    assert "step 3 was computed again, and after it" in together(3, wrapped, "run", keep_hook=False).err


@pytest.mark.slow
def test_ddp_goes_on_with_another_number_and_says_that_it_is_not_exact():
    together(3, wrapped, "run", 3).killed()
    together(2, wrapped, "run").ok()

    assert status("run")["inexact"] == ["at step 2, the processes changed from 3 to 2"]


def test_ddp_gives_the_mean_gradient():
    def gradients():
        dist.init_process_group("gloo")
        model, whole = net().double().eval(), net().double().eval()
        wrapper, rows = DistributedDataParallel(model), toy.rows(6).double()
        whole(rows).square().mean().backward()
        with onward.Run("run", model=wrapper) as run:
            for inputs in run.batches(rows, 6, steps=1):
                wrapper(inputs).square().mean().backward()
        return [[parameter.grad for parameter in each.parameters()] for each in (model, whole)]

    torch.testing.assert_close(*together(3, gradients).ok()[2].value, rtol=1e-12, atol=1e-14)


def test_steps_refuse_a_wrapper_and_batches_warn_without_one():
    def both():
        dist.init_process_group("gloo")
        model = net()
        with pytest.warns(UserWarning) if not rank() else torch.no_grad() as warned:
            onward.Run("bare", model=model).batches(steps=1)
        wrapper = DistributedDataParallel(model)
        with pytest.raises(onward.OnwardError, match="Drop the wrapper"):
            onward.Run("wrapped", model=wrapper.module).steps(steps=1)
        return warned and str(warned[0].message)

    assert "nothing that averages their gradients" in together(2, both).ok()[0].value


class Parts(nn.Module):
    """Its sizes are divided by neither 2 nor 3, one leaves a process nothing, and it has no forward."""

    def __init__(self):
        super().__init__()
        self.embed, self.read = nn.Linear(3, 7), nn.Linear(7, 1)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7), nn.Tanh()) for _ in range(2)
        )
        self.again = nn.Linear(7, 1)
        self.again.weight = self.read.weight


@dataclass
class Deep(onward.Task):
    dropout: float = 0.1

    def model(self):
        return Parts().double()

    def data(self, split):
        return toy.rows({"train": 28, "valid": 10, "test": 5}[split]).double()

    def loss(self, model, batch):
        if model.training and onward.now().step == getattr(self, "kill_at", None):
            self.die()
        hidden = nn.functional.dropout(model.embed(batch), self.dropout, model.training)
        for layer in model.layers:
            hidden = layer(hidden)
        return (model.read(hidden) + model.again(hidden) - batch[:, :1]).square().mean()


def sharded(folder, kill_at=None, steps=8, **settings):
    task, runs, moments = Deep(), internals.note_runs(), {}
    task.kill_at, task.die = kill_at, lambda: internals.settle(runs[0]) or die()
    register_optimizer_step_post_hook(lambda optimizer, *_: moments.update(optimizer.state))
    fixed = {"parallel": "fsdp", "batch_size": 14, "slices": 4, "optimizer": {"clip": 0.5, "lr": 0.02}}
    often = {"checkpoint": {"every": 2}, "log": {"every": 1}}
    onward.train(task, dir=folder, steps=steps, **fixed | often | settings)
    held = [tensor for parameter, state in moments.items() for tensor in (parameter, state["exp_avg"])]
    return sum(getattr(tensor, "_local_tensor", tensor).numel() for tensor in held)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_fsdp_resumes_exactly_and_no_process_holds_or_writes_the_whole(count):
    together(count, sharded, "whole").ok()
    for kill_at in (3, 5):
        together(count, sharded, "run", kill_at).killed()
    held = [outcome.value for outcome in together(count, sharded, "run").ok()]

    assert starts("run") == [0, 2, 4]
    assert_same_run("run", "whole")
    assert sum(held) == 2 * sum(parameter.numel() for parameter in Parts().parameters())
    assert max(held) < 0.65 * sum(held)
    pieces = manifest("run")["objects"]["optimizer"]["tensors"]["state.model.embed.weight.exp_avg"]["pieces"]
    assert [piece["size"] // 24 for piece in pieces] == {2: [4, 3], 3: [3, 3, 1]}[count]
    cli("check", "run")


@pytest.mark.slow
def test_fsdp_trains_what_one_process_does():
    call(sharded, "alone").ok()
    together(3, sharded, "run").ok()

    for ours, theirs in zip(metrics("run"), metrics("alone"), strict=True):
        assert ours.pop("split") == theirs.pop("split")
        assert ours == pytest.approx(theirs, rel=1e-6)


@pytest.mark.slow
def test_fsdp_reshards_with_equal_values_and_exports_on_one_process():
    def reshard():
        internals.save_even_without_news()
        sharded("run", steps=4)

    together(3, sharded, "run", steps=4).ok()
    expected = tensors("run")
    cli("export", "run", "--out", "out", "--checkpoint=last")
    for count in (2, 1, 4):
        together(count, reshard).ok()

        assert manifest("run")["processes"] == count
        assert tensors("run") == expected
    assert status("run")["inexact"][0] == "at step 4, the processes changed from 3 to 2"
    exported = load_file("out/model.safetensors")
    Parts().double().load_state_dict(exported)
    assert exported["embed.weight"].numpy().tobytes() == expected["model", "embed.weight"]["data"]


@pytest.mark.slow
def test_fsdp_takes_loss_scaling_recomputing_and_processes_with_no_slice():
    options = {"task": Toy(), "parallel": "fsdp", "precision": "fp16", "activation_checkpointing": True}
    options |= {"slices": 2, "steps": 9, "checkpoint": {"every": 2}}

    def train(folder, kill_at=None):
        train_task(folder, kill_at, **options)

    together(3, train, "whole").ok()
    together(3, train, "run", ("step", 6)).killed()
    together(3, train, "run").ok()

    assert starts("run")[1] > 0
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_fsdp_keeps_apart_the_gradients_of_heads_that_different_slices_use():
    class Heads(onward.Task):
        def model(self):
            return nn.ModuleDict({"low": nn.Linear(1, 2), "high": nn.Linear(1, 2)})

        def data(self, split):
            return torch.tensor([-5.0, 5.0]) if split == "train" else None

        def loss(self, model, target):
            return (model["low" if target < 0 else "high"](torch.zeros(1)) - target).square().mean()

    def train():
        onward.train(Heads(), dir="run", steps=20, batch_size=2, parallel="fsdp", optimizer={"lr": 0.3})

    together(2, train).ok()
    cli("export", "run", "--out", "out")

    weights = load_file("out/model.safetensors")
    assert weights["low.bias"].max() < -3 < 3 < weights["high.bias"].min()


def test_ddp_takes_sparse_gradients():
    def gradient():
        dist.init_process_group("gloo")
        model = nn.Sequential(nn.Embedding(4, 1, sparse=True), nn.Flatten(0), nn.PReLU(init=1))
        wrapper = DistributedDataParallel(model)
        with onward.Run("run", model=wrapper) as run:
            for ids in run.batches(torch.tensor([0, 2]), 2, steps=1):
                wrapper(ids).sum().backward()
        return model[0].weight.grad.to_dense().flatten().tolist()

    assert [outcome.value for outcome in together(2, gradient).ok()] == [[0.5, 0, 0.5, 0]] * 2
