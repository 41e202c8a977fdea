"""A step that is computed again tells bad hardware from bad data, and changes no healthy run."""

import os
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import internals
import onward
from commands import status
from processes import call, rank, together
from runs import assert_same_run, events, metrics
from trainer.toy import Toy, train

STEP = 20


@dataclass
class Faulty(Toy):
    """The environment says what goes wrong in step 20, and is no setting."""

    def loss(self, model, batch):
        plan, is_due = os.environ["PLAN"].split(), model.training and onward.now().step + 1 == STEP
        if "in-place" in plan:
            batch[0].mul_(2)
        scale = 1000 * (1 + cached_noise()) if is_due and "cache" in plan else 1
        loss = super().loss(model, batch)
        total, once = scale * loss.terms["loss"], Path(f"{plan[-1]}-has-happened")
        if is_due and "unfreezes" in plan:
            model.requires_grad_(True)
        if is_due and "data" in plan:
            total = total * 1000
        if is_due and "unseeded" in plan:
            total = total * 1000 * (1 + random.SystemRandom().random())
        if is_due and plan[0] == "flip" and rank() == int(plan[1]) and not once.exists():
            once.touch()
            hook = model[3].weight.register_hook(lambda g: (hook.remove(), flipped(g, int(plan[2])))[1])
        return onward.Loss({"loss": total}, log=loss.log)


def cached_noise():
    """Kept where no search for state can see it."""
    if "NOISE" not in os.environ:
        os.environ["NOISE"] = str(torch.rand(()).item())
    return float(os.environ["NOISE"])


def flipped(gradient, bit):
    gradient = gradient.clone()
    gradient.view(torch.int32)[0, gradient[0].abs().argmax()] ^= 1 << bit
    return gradient


def train_with(folder, plan="none", spot_checks=10_000, **settings):
    os.environ["PLAN"] = plan
    internals.spot_check_every(spot_checks)
    train(folder, task=Faulty(frozen="unfreezes" in plan), **{"slices": 3, "epochs": 3} | settings)


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    call(train_with, folder := tmp_path_factory.mktemp("checks") / "twin").ok()
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "culprit", "bit", "spot_checks"),
    [(2, 1, 30, 10_000), (1, 0, 30, 10_000), (2, 0, 0, 5), (3, 2, 30, 10_000)],
)
def test_a_flipped_bit_is_traced_to_its_process_and_does_no_harm(count, culprit, bit, spot_checks, twin):
    arguments = train_with, "run", f"flip {culprit} {bit}", spot_checks
    outcome = (call(*arguments) if count == 1 else together(count, *arguments)).ok()

    assert f"Suspect hardware: process {culprit} (host " in outcome.err
    assert [event["step"] for event in events("run", "suspect")] == [STEP]
    assert len(status("run")["suspects"]) == 1
    assert_same_run("run", twin)


def test_a_spike_that_repeats_is_put_down_to_its_examples_and_applied():
    said = call(train_with, "run", "data", log={"every": 1}).ok().err
    (spike,), row = events("run", "spike"), metrics("run", "train")[STEP - 1]

    assert "the cause is the data or the model" in said
    assert (spike["step"], spike["examples"]) == (STEP, row["ids"])
    assert row["grad_norm"] > 100
    assert not events("run", "suspect")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "settings"),
    [
        ("in-place data", {}),
        ("data", {"precision": "fp16", "slices": 1}),
        ("data", {"parallel": "fsdp", "slices": 2}),
    ],
)
def test_checking_every_step_changes_no_byte(plan, settings):
    def start(*arguments):
        return together(2, *arguments, **settings) if "parallel" in settings else call(*arguments, **settings)

    start(train_with, "checked", plan, 1).ok()
    start(train_with, "run", plan).ok()

    assert not events("checked", "suspect") + events("run", "suspect") + events("checked", "inexact")
    assert_same_run("checked", "run")


def test_a_loss_that_unfreezes_weights_is_not_taken_for_bad_hardware():
    call(train_with, "run", "unfreezes data", slices=1).ok()

    assert (len(events("run", "spike")), events("run", "suspect")) == (1, [])


@pytest.mark.parametrize("plan", ["unseeded", "cache"])
def test_a_step_that_does_not_repeat_blames_no_process(plan):
    call(train_with, "run", plan, slices=1).ok()

    assert "comes out otherwise each time" in status("run")["inexact"][0]
    assert not events("run", "suspect")
