"""The parts of the GPU path that a CPU can run."""

import pickle
import shutil
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import internals
import onward
from onward.toolkit import to_device
from processes import call
from runs import assert_same_run, manifest, metrics, saved, starts, tensors
from trainer.toy import Toy, train, trained


def looking_late(folder, **options):
    internals.pretend_syncs_are_costly(pytest.MonkeyPatch())
    return train(folder, **options)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_looking_at_the_numbers_late_trains_the_same_and_resumes_exactly(precision):
    options = {"precision": precision, "slices": 2, "optimizer": {"clip": 0.01}}
    trained("at once", **options).ok()
    call(looking_late, "late", **options).ok()
    call(looking_late, "killed", kill_at=("step", 11), **options).killed()
    call(looking_late, "killed", **options).ok()

    assert metrics("late") == metrics("at once")
    assert tensors("late") == tensors("at once")
    assert starts("killed") == [0, 9]
    assert_same_run("killed", "late")


class Poisoned(Toy):
    def loss(self, model, batch):
        self.seen_weights = {onward.now().step: model[3].weight.clone()} | getattr(self, "seen_weights", {})
        loss = super().loss(model, batch).terms["loss"]
        return onward.Loss({"loss": loss * (torch.nan if model.training and onward.now().step == 1 else 1)})


@pytest.mark.parametrize(
    "first_to_look", [{"log": {"every": 4}}, {"checkpoint": {"every": 4}}, {"eval": {"every": 4}}]
)
def test_a_late_look_names_the_right_step_and_the_weights_have_stood_still(monkeypatch, first_to_look):
    internals.pretend_syncs_are_costly(monkeypatch)
    task, rarely = Poisoned(), {"log": {"every": 50}, "checkpoint": {"every": 50}, "schedule": {"warmup": 0}}

    with pytest.raises(onward.OnwardError, match="loss of step 2 is not finite"):
        onward.train(task, dir="run", **rarely | first_to_look)

    assert max(task.seen_weights) == 3
    assert task.seen_weights[3].equal(task.seen_weights[1])
    assert not task.seen_weights[1].equal(task.seen_weights[0])
    assert saved("run") == [0]


class Blocks(Toy):
    def model(self):
        def block():
            return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh())

        model = nn.Sequential(nn.Linear(4, 8), block(), block(), nn.Linear(8, 3))
        self.calls = 0
        model[1][0].register_forward_hook(lambda *_: setattr(self, "calls", self.calls + 1))
        return model


def test_recomputed_activations_change_no_bit():
    tasks = Blocks(), Blocks()
    for task, recomputes in zip(tasks, (False, True), strict=True):
        onward.train(task, dir=str(recomputes), steps=5, slices=2, activation_checkpointing=recomputes)

    assert tasks[1].calls - tasks[0].calls == 5 * 2
    assert tensors("True") == tensors("False")


def test_recomputing_needs_blocks():
    class Flat(Toy):
        def model(self):
            return nn.Linear(4, 3)

    with pytest.raises(onward.OnwardError, match="found no blocks"):
        onward.train(Flat(), dir="run", activation_checkpointing=True)


class Lengths(onward.Task):
    """A new shape at each step, and more of them than torch compiles by default."""

    def model(self):
        return nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1))

    def data(self, split):
        return range(12) if split == "train" else None

    def loss(self, model, batch):
        return model(torch.randn(onward.now().step + 2, 2)).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("recomputes", [False, True])
def test_each_shape_is_compiled_for_itself(recomputes):
    def shapes():
        from torch._inductor import compile_fx

        seen = []
        compile_fx.compile_fx = lambda graph, inputs, **_: (
            seen.append(next(i.shape for i in inputs if not i.requires_grad)) or graph
        )
        options = {"steps": 12, "batch_size": 1, "activation_checkpointing": recomputes}
        pickle.dumps(onward.train(Lengths(), dir="run", compile=True, **options).model)
        return [[int(size) for size in shape] for shape in seen]

    assert call(shapes).ok().value == [[rows, 2] for rows in range(2, 14)]
    assert list(manifest("run")["objects"]["model"]["tensors"]) == ["0.weight", "0.bias"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_compiled_run_resumes_exactly_with_an_empty_cache(monkeypatch, tmp_path):
    options = {
        "task": Toy(editions={"valid": None, "test": None}),
        "compile": True,
        "steps": 5,
        "batch_size": 27,
    }

    def compiled(folder, kill_at):
        from torch._inductor import config

        config.cpp.vec_isa_ok = True  # or it tries each instruction set, in a new interpreter
        train(folder, kill_at, **options)

    def start(folder, cache, kill_at=None):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / cache))
        monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
        return call(compiled, folder, kill_at)

    start("whole", "first").ok()
    start("run", "first", ("step", 5)).killed()
    start("run", "second").ok()

    assert starts("run") == [0, 3]
    assert list((tmp_path / "second").rglob("*.so"))
    assert_same_run("run", "whole")


def test_every_tensor_of_a_batch_goes_to_the_device():
    @dataclass(frozen=True)
    class Pair:
        left: torch.Tensor
        right: dict

    batch = [Pair(torch.ones(1), {"ids": (torch.ones(1), "text")})]

    (moved,) = to_device(batch, torch.device("meta"))

    assert (moved.left.is_meta, moved.right["ids"][0].is_meta, moved.right["ids"][1]) == (True, True, "text")
    assert batch[0].left.is_cpu
