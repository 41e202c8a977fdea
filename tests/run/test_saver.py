import errno
import os
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import internals
import onward
import toy
from commands import cli
from processes import call, die
from runs import assert_same_run, checkpoint, contents, manifest, saved, starts, tensors


def on_the_writer(monkeypatch, action):
    fsync = os.fsync

    def hooked(descriptor):
        if threading.current_thread().name == "onward-writer":
            action()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", hooked)


def test_training_goes_on_during_a_save_and_does_not_leak_into_it(monkeypatch):
    go_on = threading.Event()

    def grow(run, _objects):
        run.state.setdefault("nested", [[]])[0].append(run.step)
        run.state.setdefault("sum", torch.zeros(2)).add_(1)

    def hold_the_writer(run, objects):
        grow(run, objects)
        if run.step == 2:
            internals.settle(run)
            on_the_writer(monkeypatch, lambda: go_on.wait(60))
        if run.step == 5:
            assert saved("slow") == [0]
            go_on.set()

    toy.train("blocking", 6, in_step=lambda *both: internals.settle(*both) or grow(*both))
    toy.train("slow", 6, in_step=hold_the_writer)

    slow, blocking = (
        manifest(name, 3) | {"witness": None, "checksum": None} for name in ("slow", "blocking")
    )
    assert slow == blocking
    assert tensors("slow", 3) == tensors("blocking", 3)


def test_a_failed_save_surfaces_at_the_next_step(monkeypatch):
    steps = []

    def fail():
        raise OSError(errno.EIO, "Input/output error")

    def break_the_disk(run, _objects):
        steps.append(run.step + 1)
        internals.wait_for_writer(run)
        if run.step == 4:
            on_the_writer(monkeypatch, fail)

    with pytest.raises(onward.OnwardError, match=r"Could not save step 6 in run: .*Input/output") as failure:
        toy.train("run", in_step=break_the_disk, keep=1)

    assert (failure.value.exit_status, steps[-1], saved("run")) == (1, 7, [3])
    cli("check", "run")


def test_saves_do_not_pass_through_the_temporary_folder():
    def train():
        toy.parts()  # torch makes a cache there for itself
        made = []
        sys.addaudithook(
            lambda event, details: made.append(details) if event.startswith("tempfile.") else None
        )
        toy.train("run")
        return made

    assert call(train).ok().value == []
    assert saved("run") == [6, 9, 12]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")
def test_saving_takes_one_copy_of_the_state_and_resuming_no_more():
    size = 128 * 2**20  # beside which the writer's block of 8 MiB is well within the margin

    def peak():
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

    def train(steps):
        toy.train(f"warm{steps}")
        model = nn.ParameterList(torch.ones(size // 16) for _ in range(4))
        before = peak()
        with onward.Run("run", model=model, save_every=1) as run:
            restored = peak() - before
            for _ in run.batches(steps=steps):
                model[0].data += 1
        return restored / size, (peak() - before) / size

    _, fresh = call(train, 3).ok().value
    restoring, resumed = call(train, 6).ok().value

    assert 0.9 < fresh < 1.15
    assert restoring < 0.15
    assert resumed < 1.15


def test_retention_spares_named_checkpoints_until_the_name_moves():
    seen = {}

    def name(run, _objects):
        internals.settle(run)
        seen[run.step] = saved("run")
        if run.step + 1 in (2, 7):
            run.keep("best")
        if run.step + 1 == 1:
            run.keep("first")

    toy.train("run", in_step=name, keep=2)

    assert seen[6] == [1, 2, 3, 6]
    assert saved("run") == [1, 7, 9, 12]
    assert manifest("run")["kept"] == {"first": 1, "best": 7}
    assert sorted(path.name for path in checkpoint("run", 12).iterdir()) == [
        "manifest.json",
        "model.safetensors",
        "optimizer.safetensors",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kill_at", [None, 11])
def test_poisoned_weights_displace_no_good_checkpoint(kill_at):
    def poison(run, objects):
        if run.step == 6:
            objects["model"][0].weight.data[0, 0] = float("nan")
        if run.step % 3 == 2:
            run.keep("best")

    if kill_at:
        call(toy.train, "run", 18, in_step=poison, keep=2, kill_at=kill_at).killed()
    toy.train("run", 18, in_step=poison, keep=2)

    assert saved("run") == [3, 6, 15, 18]
    assert manifest("run")["kept"] == {"best": 6}


def fine_tune(folder, kill_at=None, backbone_seed=0):
    onward.seed(backbone_seed)
    backbone = nn.Linear(3, 300).requires_grad_(False)
    onward.seed(0)
    model = nn.Sequential(backbone, nn.Linear(300, 1))
    objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1e-3)}
    with onward.Run(folder, save_every=2, keep=9, leave_out_frozen=True, threads=1, **objects) as run:
        for batch in run.batches(toy.rows(), 4, steps=10):
            backbone.requires_grad_(run.step == 5)
            toy.learn(run, objects, batch)
            if run.step == kill_at:
                internals.settle(run)
                die()


@pytest.mark.slow
def test_a_frozen_backbone_is_left_out_until_it_has_been_trained():
    fine_tune("whole")
    for kill_at in (3, 9):
        call(fine_tune, "run", kill_at).killed()
    fine_tune("run")

    assert starts("run") == [0, 2, 8]
    assert [("model", "0.weight") in tensors("run", step) for step in (4, 8)] == [False, True]
    assert_same_run("run", "whole")


def test_a_backbone_that_was_left_out_must_be_built_the_same():
    call(fine_tune, "run", 3).killed()
    before = contents("run/checkpoints")

    with pytest.raises(onward.OnwardError, match=r"frozen tensor model\.0\.weight.*differs"):
        fine_tune("run", backbone_seed=1)

    assert contents("run/checkpoints") == before


@pytest.mark.slow
def test_damage_is_passed_over_although_only_an_older_checkpoint_leaves_the_backbone_out():
    fine_tune("whole")
    call(fine_tune, "run", 7).killed()
    path = checkpoint("run", 6) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"x")

    fine_tune("run")

    assert starts("run") == [0, 4]
    assert_same_run("run", "whole")


def test_poisoned_statistics_count_as_poison_and_accepted_changes_go_back_before_them():
    def train(steps, bad_step, **options):
        norm = nn.BatchNorm1d(3)
        with onward.Run("run", model=norm, save_every=1, keep=1, **options) as run:
            for step in run.batches(steps=steps):
                norm(toy.rows() / (step != bad_step))

    train(5, 2)
    assert saved("run") == [2, 5]

    train(4, None, accept_changes=True)
    assert (starts("run"), saved("run")) == ([0, 2], [4])
