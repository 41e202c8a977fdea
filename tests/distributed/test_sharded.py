"""Sharded runs give the bytes of unsharded ones, on any number of processes."""

import copy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import register_optimizer_step_post_hook

import internals
import onward
import toy
from commands import cli, status
from processes import call, command, die, rank, together
from recipes.tiny_gpt import make_tiny_gpt, write_text
from runs import assert_same_run, events, manifest, metrics, starts, tensors

pytestmark = pytest.mark.slow


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = 0.1
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 37), nn.Linear(37, 7)
        self.key, self.value, self.gate = nn.Linear(7, 7), nn.Linear(7, 7), nn.Parameter(torch.tensor(0.7))

    def forward(self, hidden, memory):
        hidden = hidden + self.key(memory) * self.value(memory)
        return hidden + self.gate * self.down(
            nn.functional.dropout(self.up(self.norm(hidden)), self.dropout, self.training)
        )


class Awkward(nn.Module):
    """Few of its sizes divide, and it has tied, frozen, scalar, unused and rarely used parameters.

    One block is called twice, and all read one tensor, whose gradient is therefore a sum across blocks.
    """

    def __init__(self):
        super().__init__()
        self.embed, self.statistics = nn.Linear(3, 7), nn.BatchNorm1d(7)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.read, self.again, self.rare, self.unused = (nn.Linear(7, 1) for _ in range(4))
        self.again.weight = self.read.weight
        self.blocks[1].up.requires_grad_(False)

    def forward(self, rows):
        hidden = memory = self.statistics(self.embed(rows).float())
        for number in (0, 1, 2, 2):
            hidden = self.blocks[number](hidden, memory)
        return self.read(hidden) + self.again(hidden) + (self.rare(hidden) if rows[0, 0] > 0.9 else 0)


@dataclass
class Counted(onward.Task):
    def model(self):
        return Awkward()

    def data(self, split):
        return toy.rows({"train": 42, "valid": 10, "test": 5}[split])

    def counts(self, batch):
        return {"loss": (batch[:, 1] > 0).sum()}

    def loss(self, model, batch):
        if model.training and onward.now().step == getattr(self, "kill_at", None):
            self.die()
        errors = (model(batch).float() - batch[:, :1]).square()
        return onward.Loss({"loss": errors[batch[:, 1] > 0].sum()})


def train(folder, kill_at=None, steps=4, **settings):
    """Return the share of the weights and first moments that this process holds."""
    task, runs, moments = Counted(), internals.note_runs(), {}
    task.kill_at, task.die = kill_at, lambda: internals.settle(runs[-1]) or die()
    fixed = {"parallel": "fsdp", "batch_size": 21, "slices": 7, "threads": 1, "log": {"every": 1}}
    fixed |= {"optimizer": {"clip": 0.5, "lr": 0.02}, "precision": "fp32", "checkpoint": {"every": 2}}
    with register_optimizer_step_post_hook(lambda optimizer, *_: moments.update(optimizer.state)):
        onward.train(task, dir=folder, steps=steps, **fixed | settings)
    held = [t for parameter, state in moments.items() for t in (parameter, state.get("exp_avg", parameter))]
    return sum(getattr(t, "_local_tensor", t).numel() for t in held) / sum(t.numel() for t in held)


VARIANTS = {
    "adamw": {"ema": 0.9, "nonfinite": "skip"},
    "lamb": {"optimizer": {"name": "lamb", "clip": 0.5}, "activation_checkpointing": True},
    "bf16": {"precision": "bf16", "optimizer": {"name": "sgd", "momentum": 0.9, "clip": 0.5}},
    "fp16": {"precision": "fp16", "steps": 8, "optimizer": {"name": "adamax"}, "slices": 2},
    "phases": {"phases": [{"steps": 2, "freeze": ["blocks.0.*"]}, {}], "optimizer": {"name": "adagrad"}},
}


def train_all(prefix, **settings):
    return [train(f"{prefix}-{name}", **own | settings) for name, own in VARIANTS.items()]


def test_fsdp_gives_the_unsharded_run_on_one_process_and_on_three():
    call(train_all, "plain", parallel="replicate").ok()
    call(train_all, "1").ok()
    held = [share for outcome in together(3, train_all, "3").ok() for share in outcome.value]

    for name in VARIANTS:
        assert_same_run(f"1-{name}", f"plain-{name}")
        assert_same_run(f"3-{name}", f"plain-{name}")
        assert any("grad_norm" in row for row in metrics(f"3-{name}"))  # under fp16, not all overflowed
    assert max(held) < 0.45
    stored = manifest("3-adamw")["objects"]["optimizer"]["tensors"]
    assert [piece["size"] // 12 for piece in stored["state.model.embed.weight.exp_avg"]["pieces"]] == [
        3,
        3,
        1,
    ]
    assert "state.model.rare.weight.exp_avg" in stored
    assert "state.model.unused.weight.exp_avg" not in stored


def test_killed_on_4_then_2_then_3_processes_it_is_one_verified_run():
    call(train, "whole", steps=8, parallel="replicate").ok()
    together(4, train, "run", 3, steps=8).killed()
    together(2, train, "run", 5, steps=8).killed()
    together(3, train, "run", steps=8).ok()

    assert starts("run") == [0, 2, 4]
    assert_same_run("run", "whole")
    assert [row["steps"] for row in events("run", "verify")] == [[3], [5]]
    assert status("run")["inexact"] == []
    cli("check", "run")
    cli("export", "run", "--out", "out", "--checkpoint=last")
    exported = load_file("out/model.safetensors")
    assert exported["embed.weight"].numpy().tobytes() == tensors("whole")["model", "embed.weight"]["data"]


OPTIMIZERS = {
    "fused": lambda parameters: torch.optim.AdamW(parameters, 0.02, fused=True),
    "foreach": lambda parameters: torch.optim.AdamW(parameters, 0.02, foreach=True),
}


def own_loop(folder, how, optimizer, kill_at=None):
    onward.seed(0)
    model = onward.shard(Awkward) if how == "onward.shard" else Awkward()
    if how == "fully_shard":
        scalars = {block.gate for block in model.blocks}
        for module in (*model.blocks, model):
            fully_shard(module, ignored_params=scalars)
    optimizer = OPTIMIZERS[optimizer](parameters := list(model.parameters()))
    with onward.Run(folder, model=model, optimizer=optimizer, threads=1, save_every=2) as run:
        for step in run.steps(toy.rows(42), 17, slices=4, count=lambda rows: (rows[:, 1] > 0).sum(), steps=5):
            for rows in step:
                loss = (model(rows) - rows[:, :1])[rows[:, 1] > 0].square().mean()
                loss.backward()
                run.log(loss=loss)
            run.log(norm=nn.utils.clip_grad_norm_(parameters, 0.5))
            model.embed.weight.grad += torch.randn_like(model.embed.weight.grad)
            optimizer.step()
            with torch.no_grad():  # after which FSDP2 would leave the root's weights gathered
                model(toy.rows(2))
            model.zero_grad()
            model.blocks[0].dropout *= 0.9
            if run.step == kill_at:
                internals.settle(run)
                die()
        model.eval()(toy.rows(2))


@pytest.mark.parametrize(("how", "optimizer"), [("fully_shard", "foreach"), ("onward.shard", "fused")])
def test_an_own_loop_gives_the_unsharded_run_across_a_kill_and_a_change_of_count(how, optimizer):
    def sharded(kill_at=None):
        if how == "fully_shard":
            dist.init_process_group("gloo")
        own_loop("run", how, optimizer, kill_at)

    call(own_loop, "plain", None, optimizer).ok()
    together(3, sharded, 3).killed()
    assert "Not saved" not in together(2, sharded).ok().err

    assert starts("run") == [0, 2]
    assert_same_run("run", "plain")
    assert status("run")["verified"] is True


def test_slices_that_call_different_blocks_are_refused():
    def choose():
        heads = onward.shard(lambda: nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)))
        heads.forward = lambda number: heads[number](torch.ones(1))
        with onward.Run("run", heads=heads) as run:
            for step in run.steps(steps=1):
                for _ in step:
                    heads(rank()).sum().backward()

    assert "called different blocks" in together(2, choose).err


def test_a_penalty_on_sharded_weights_is_refused_inside_a_slice():
    def penalise():
        model = onward.shard(lambda: nn.Sequential(nn.Linear(1, 1)))
        model(torch.ones(1)).sum().backward()  # FSDP2's own sum works outside a run
        with onward.Run("run", model=model) as run:
            for step in run.steps(steps=1):
                for _ in step:
                    (model(torch.ones(1)) + model[0].weight.full_tensor().square()).sum().backward()

    assert "outside its block's forward pass" in call(penalise).err


class Irregular(nn.Module):
    """Reads its weights back as it is built, in the ways that real models do."""

    def __init__(self):
        super().__init__()
        layer = nn.Sequential(nn.Linear(3, 96), nn.Linear(96, 96))
        self.first = layer
        self.layers = nn.ModuleList(copy.deepcopy(layer[1]) for _ in range(3))
        self.table = nn.Parameter(torch.randn(97, 96) * 0.02)
        for number, each in enumerate(self.layers):
            nn.init.trunc_normal_(each.weight, std=0.1) if number else nn.init.orthogonal_(each.weight)
        self.first[1].weight.data.mul_(0.5)[3].zero_()
        self.register_buffer("noise", torch.randn(96), persistent=False)
        self.scale = float(self.layers[0].weight.detach().std())
        scripted = torch.jit.CompilationUnit("def twice(weight):\n    return 2 * weight\n")
        self.layers[2].weight.data = scripted.twice(self.layers[1].weight.data)
        self.double()

    def forward(self, rows):
        hidden = self.first(rows.double()) + self.noise
        for layer in self.layers:
            hidden = layer(hidden) * self.scale
        return hidden @ self.table.T


@dataclass
class Built(onward.Task):
    is_plain: bool = False

    def model(self):
        model = (
            nn.Sequential(nn.Linear(3, 96), nn.Linear(96, 96), nn.Linear(96, 2))
            if self.is_plain
            else Irregular()
        )
        self.devices = [*getattr(self, "devices", []), next(model.parameters()).device.type]
        return model

    def data(self, split):
        return toy.rows(8) if split == "train" else None

    def initialize(self, model, batch):
        next(model.parameters()).div_(model(batch).std())

    def loss(self, model, batch):
        return model(batch).square().mean()


def test_a_model_is_built_in_parts_with_the_values_of_a_whole_one_and_on_meta_at_a_restart():
    def build(prefix, lengths, **settings):
        freed, devices, factored = internals.keep_no_weight_whole(), [], {"name": "torch.optim.Adafactor"}
        for is_plain, own in enumerate([{"init": {"from": "start.safetensors"}}, {"optimizer": factored}]):
            for steps in lengths:
                task = Built(bool(is_plain))
                fixed = {"batch_size": 4, "slices": 2, "threads": 1, "log": {"every": 1}, **own}
                onward.train(task, dir=f"{prefix}-{is_plain}", steps=steps, **fixed | settings)
                devices += task.devices[-1:]
        return sum(freed), devices

    save_file({"layers.1.weight": torch.rand(96, 96).double()}, "start.safetensors")
    call(build, "whole", [1, 2]).ok()
    freed, devices = together(2, build, "parts", [1, 2], parallel="fsdp").ok()[1].value

    assert_same_run("parts-0", "whole-0")
    assert_same_run("parts-1", "whole-1")
    assert freed > 4 * 96 * 96 * 4
    assert devices == ["cpu", "cpu", "cpu", "meta"]


def test_a_pretrained_language_model_is_loaded_in_parts_and_goes_on_from_meta():
    make_tiny_gpt(Path("tiny"))
    settings = {"batch_size": 6, "slices": 3, "threads": 1, "precision": "bf16", "log": {"every": 1}}
    settings["task"] = {"model": "tiny", "train": write_text(), "sample_length": 3}
    settings["schedule"] = {"name": "constant", "warmup": 0}

    def tune(folder, steps, parallel="fsdp"):
        internals.keep_no_weight_whole()
        onward.train("gpt", dir=folder, steps=steps, parallel=parallel, **settings)

    call(lambda: [tune("plain", steps, "replicate") for steps in (2, 4)]).ok()
    together(2, tune, "run", 2).ok()
    call(tune, "run", 4).ok()

    assert_same_run("run", "plain")
    assert "Confirmed: the logged loss of step 4" in call(command, "replay", "run", "--step", "4").ok().out
