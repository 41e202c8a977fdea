"""The user's own loop, killed for real."""

import os
import random
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import internals
import onward
from processes import call, die
from runs import assert_same_run, checkpoint, manifest, metrics, saved, starts, tensors

SIZE = 54
STEPS_AN_EPOCH = 7


class Noisy:
    """Draws from all three global generators."""

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        noise = torch.randn(4) + np.random.rand() + random.random()
        return torch.full((4,), index / SIZE) + noise / 10, index % 3, index


def train(folder, kill_at=None, seed=0, save_every=3, workers=0, slices=None):
    """`kill_at` is ("step", n), ("validation", epoch) or ("save", step)."""
    onward.seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    own = np.random.default_rng(seed)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "own": own}
    run = onward.Run(folder, save_every=save_every, log_every=4, **objects)
    if kill_at and kill_at[0] == "save":
        die_before_writing(checkpoint(folder, kill_at[1]) / "optimizer.safetensors")

    def backward(inputs, labels, ids):
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        run.log(loss=loss)
        run.log("seen", ids=ids.tolist())

    for epoch in run.epochs(4):
        model.train()
        run.state["epochs_begun"] = run.state.get("epochs_begun", 0) + 1
        run.log("top", draw=own.random() + random.random())
        loop = partial(run.steps, slices=slices) if slices else run.batches
        for batch in loop(Noisy(), batch_size=8, workers=workers):
            optimizer.zero_grad()
            for part in batch if slices else [batch]:
                backward(*part)
            optimizer.step()
            run.state["walk"] = run.state.get("walk", 0) + own.normal() + np.random.rand()
            if kill_at == ("step", run.step + 1):
                die_once_saved(run)
        scheduler.step()
        model.eval()
        score = model(torch.randn(16, 4)).std().item()
        if kill_at == ("validation", epoch):
            die_once_saved(run)
        run.log("valid", score=score)
        if score > run.state.get("best", 0):
            run.state["best"] = score
            run.keep("best")


def die_once_saved(run):
    """So that the test knows which checkpoint the next start finds, and that the log is ahead of it."""
    internals.settle(run)
    die()


def die_before_writing(path):
    replace = os.replace
    os.replace = lambda source, target: die() if target == path.absolute() else replace(source, target)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """The undisturbed runs, by their slices."""
    folders = {slices: tmp_path_factory.mktemp("whole") for slices in (None, 3)}
    for slices, folder in folders.items():
        call(train, folder, slices=slices).ok()
    return folders


@pytest.fixture(params=[None, 3], ids=["batches", "slices"])
def slices(request, twins):
    shutil.copytree(twins[request.param], "whole")
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kill_at", "resumes_at"),
    [
        (("step", 1), 0),
        (("step", 2 * STEPS_AN_EPOCH), 12),
        (("step", 3 * STEPS_AN_EPOCH + 1), 21),
        (("step", 4 * STEPS_AN_EPOCH), 27),
        (("validation", 1), 12),
        (("validation", 3), 27),
        (("save", 12), 9),
        (("save", 28), 27),
    ],
    ids=str,
)
def test_a_kill_changes_nothing(slices, kill_at, resumes_at):
    call(train, "killed", kill_at, slices=slices).killed()
    call(train, "killed", slices=slices).ok()

    assert starts("killed") == [0, resumes_at]
    assert_same_run("killed", "whole")


@pytest.mark.slow
def test_a_kill_at_every_single_step_changes_nothing(slices):
    for step in range(1, 4 * STEPS_AN_EPOCH + 1):
        call(train, "killed", ("step", step), save_every=1, slices=slices).killed()
    call(train, "killed", slices=slices).ok()

    assert starts("killed") == [0, *range(4 * STEPS_AN_EPOCH)]
    assert_same_run("killed", "whole")


@pytest.mark.slow
def test_two_kills_with_no_save_between_change_nothing(slices):
    for _ in range(2):
        call(train, "killed", ("step", 11), slices=slices).killed()
    call(train, "killed", slices=slices).ok()

    assert starts("killed") == [0, 9, 9]
    assert_same_run("killed", "whole")


@pytest.mark.slow
def test_workers_and_the_save_interval_may_change_at_each_kill(slices):
    call(train, "killed", ("step", 11), workers=2, save_every=5, slices=slices).killed()
    call(train, "killed", ("step", 24), workers=0, save_every="1epoch", slices=slices).killed()
    call(train, "killed", workers=1, save_every="10min", slices=slices).ok()

    assert starts("killed") == [0, 10, 21]
    assert_same_run("killed", "whole")


def test_each_epoch_of_a_killed_run_sees_every_example_once():
    call(train, "killed", ("step", 11)).killed()
    call(train, "killed").ok()

    ids = [index for row in metrics("killed", "seen") for index in row["ids"]]
    epochs = [tuple(ids[start : start + SIZE]) for start in range(0, len(ids), SIZE)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(SIZE))] * 4
    assert len(set(epochs)) == 4


@pytest.mark.slow
def test_another_seed_gives_another_run():
    for seed in (0, 2**32):  # the same seed to torch's own generator
        call(train, str(seed), seed=seed).ok()

    first, second = (tensors(str(seed))["model", "0.weight"] for seed in (0, 2**32))
    assert first != second
    assert metrics("0", "seen") != metrics(str(2**32), "seen")


@pytest.mark.slow
def test_a_finished_run_does_nothing_more(slices):
    before = saved("whole"), manifest("whole"), metrics("whole")
    call(train, "whole", ("step", 28), slices=slices).ok()

    assert (saved("whole"), manifest("whole"), metrics("whole")) == before
