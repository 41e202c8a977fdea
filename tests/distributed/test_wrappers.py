"""The user's own DistributedDataParallel or FSDP2, under `run.batches`."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import internals
import onward
import toy
from commands import status
from processes import die, rank, together
from runs import assert_same_run, checkpoint, metrics, starts, tensors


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
