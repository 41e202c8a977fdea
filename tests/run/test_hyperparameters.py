"""An edited argument of an optimizer or scheduler is refused or applied, never silently overwritten."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

import internals
import onward
from onward import OnwardError
from processes import call, die
from runs import assert_same_run, contents, events, metrics, starts


class Decay:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, step):
        return self.factor**step


def warm_then_halve(optimizer):
    parts = [schedules.ConstantLR(optimizer, 0.25, 6), schedules.ExponentialLR(optimizer, 0.5)]
    return schedules.SequentialLR(optimizer, parts, [6])


# All factors are powers of two, so a run with an eighth of the rate has exactly an eighth at each step.
SCHEDULES = {
    "none": lambda optimizer: None,
    "step": lambda optimizer: schedules.StepLR(optimizer, 3, 0.5),
    "lambda": lambda optimizer: schedules.LambdaLR(optimizer, lambda step: min(step / 8, 1)),
    "sequential": warm_then_halve,
    "plateau": lambda optimizer: schedules.ReduceLROnPlateau(optimizer, factor=0.5, patience=1),
    "restarts": lambda optimizer: schedules.CosineAnnealingWarmRestarts(optimizer, 2, 2),
}


def build(schedule=SCHEDULES["none"], lr=0.5, **options):
    onward.seed(0)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr, **options)
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}


def train(objects, steps, folder="run", accept=False, at=None, do=None):
    model, optimizer, scheduler = objects.values()
    with onward.Run(folder, save_every=4, accept_changes=accept, **objects) as run:
        for step in run.batches(steps=steps):
            if step == at:
                internals.wait_for_save(run)
                do()
            run.log(rate=optimizer.param_groups[0]["lr"])
            optimizer.zero_grad()
            model(torch.randn(2)).square().sum().backward()
            optimizer.step()
            if scheduler:
                scheduler.step(*[1.0] * isinstance(scheduler, schedules.ReduceLROnPlateau))


def rates(folder="run"):
    return [row["rate"] for row in metrics(folder)]


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1 / 8, 8])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_new_rate_is_refused_and_once_accepted_stays_in_force(name, factor):
    schedule = SCHEDULES[name]
    train(build(schedule), 20, "old")
    train(build(schedule), 4)
    before = contents("run/checkpoints")

    with pytest.raises(OnwardError, match=rf"optimizer\.(initial_)?lr +0\.5 +{0.5 * factor}"):
        train(build(schedule, 0.5 * factor), 20)
    assert contents("run/checkpoints") == before

    train(build(schedule, 0.5 * factor), 9, accept=True)
    for steps in (14, 20):
        train(build(schedule, 0.5 * factor), steps)
    assert rates() == rates("old")[:4] + [rate * factor for rate in rates("old")[4:]]
    with pytest.raises(OnwardError, match="lr"):
        train(build(schedule), 21)


@pytest.mark.slow
def test_an_accepted_rate_is_recorded_and_survives_a_kill_before_the_next_save():
    def start(lr, steps, **options):
        train(build(SCHEDULES["step"], lr), steps, **options)

    for folder in ("whole", "killed"):
        call(start, 0.5, 4, folder=folder).ok()
    call(start, 0.05, 14, folder="whole", accept=True).ok()
    call(start, 0.05, 14, folder="killed", accept=True, at=6, do=die).killed()
    call(start, 0.05, 14, folder="killed").ok()

    assert starts("killed") == [0, 4, 4]
    assert "optimizer.initial_lr" in str(events("killed"))
    assert rates("killed")[-1] == 0.05 / 16
    assert_same_run("killed", "whole")


def group(key):
    return lambda objects: objects["optimizer"].param_groups[0][key]


def scheduled(kind, *before):
    return lambda value: build(lambda optimizer: kind(optimizer, *before, value))


EDITS = {
    "optimizer.weight_decay": (lambda v: build(weight_decay=v), 0.1, 0.0, group("weight_decay")),
    "optimizer.betas": (lambda v: build(betas=v), (0.9, 0.99), (0.8, 0.99), group("betas")),
    "optimizer.lr": (lambda v: build(lr=torch.tensor(v)), 0.5, 0.25, group("lr")),
    "optimizer.eps": (lambda v: build(eps=v), np.float32(0.5), np.float32(0.25), group("eps")),
    "scheduler.base_lrs": (
        lambda v: build(SCHEDULES["lambda"], torch.tensor(v)),
        0.5,
        0.25,
        lambda objects: objects["scheduler"].base_lrs[0],
    ),
    "scheduler.T_max": (scheduled(schedules.CosineAnnealingLR), 10, 20, lambda o: o["scheduler"].T_max),
    "scheduler.milestones": (
        scheduled(schedules.MultiStepLR),
        np.array([6]),
        np.array([7]),
        lambda objects: list(objects["scheduler"].milestones),
    ),
    "scheduler.step_size": (scheduled(schedules.StepLR), float("inf"), 3, lambda o: o["scheduler"].step_size),
    "scheduler.lr_lambdas[0].factor": (
        lambda v: scheduled(schedules.LambdaLR)(Decay(v)),
        0.5,
        0.9,
        lambda objects: objects["scheduler"].lr_lambdas[0].factor,
    ),
}


@pytest.mark.parametrize("key", EDITS)
def test_any_edited_argument_is_refused_by_name_and_applied_once_accepted(key):
    build_with, old, new, read = EDITS[key]
    train(build_with(old), 2)
    train(build_with(old), 3)

    with pytest.raises(OnwardError) as refusal:
        train(build_with(new), 4)
    assert key in str(refusal.value)

    for steps, accept in [(4, True), (5, False)]:
        train(objects := build_with(new), steps, accept=accept)
        assert read(objects) == new
        assert type(read(objects)) is type(read(build_with(new)))


def one_cycle(optimizer):
    return schedules.OneCycleLR(optimizer, 0.5, 20)


@pytest.mark.parametrize("interrupted_at", [3, 7])
@pytest.mark.parametrize("schedule", [*SCHEDULES.values(), one_cycle], ids=[*SCHEDULES, "one cycle"])
def test_a_notebook_cell_run_again_with_the_same_objects_is_no_edit(schedule, interrupted_at):
    train(build(schedule), 12, "whole")
    objects = build(schedule)
    with pytest.raises(KeyboardInterrupt):
        train(objects, 10, at=interrupted_at, do=interrupt)
    train(objects, 10)
    train(build(schedule), 12)

    assert_same_run("run", "whole")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["none", "step", "plateau"])
def test_objects_that_were_refused_still_hold_the_edit(name):
    for folder in ("run", "fresh"):
        train(build(SCHEDULES[name]), 4, folder)
    train(build(SCHEDULES[name], 0.0625), 8, "fresh", accept=True)

    objects = build(SCHEDULES[name], 0.0625)
    with pytest.raises(OnwardError):
        train(objects, 8)
    train(objects, 8, accept=True)

    assert_same_run("run", "fresh")
