"""A loss or gradient that is not finite never reaches the weights."""

import math
from dataclasses import dataclass

import pytest
import torch

import onward
from commands import failing, status
from runs import assert_same_run, metrics, saved, starts, tensors
from trainer.toy import Toy, trained


@dataclass
class Poisoned(Toy):
    where: str = "loss"

    def loss(self, model, batch):
        is_hit = model.training and onward.now().step + 1 == 5
        if is_hit and self.where == "loss":
            batch = [batch[0] * math.nan, *batch[1:]]  # which reaches batch norm's statistics too
        loss = super().loss(model, batch)
        if is_hit and self.where == "gradient":
            loss.terms["loss"].register_hook(lambda gradient: gradient * math.inf)
        return loss


both = pytest.mark.parametrize("where", ["loss", "gradient"])
EACH_STEP = {"checkpoint": {"every": 1, "keep": 10}, "log": {"every": 1}, "epochs": 1}


@pytest.mark.slow
@both
def test_the_run_stops_and_names_the_step_and_its_examples(where):
    onward.train(Toy(), dir="healthy", **EACH_STEP)
    with failing(f"The {where} of step 5 is not finite") as failure:
        onward.train(Poisoned(where=where), dir="run", **EACH_STEP)

    assert ", ".join(map(str, metrics("healthy", "train")[4]["ids"])) in str(failure.value)
    assert saved("run")[-1] == 4
    assert tensors("run") == tensors("healthy", 4)
    assert status("run")["reason"].startswith(f"The {where} of step 5")


@both
@pytest.mark.parametrize("slices", [1, 2])
def test_a_skipped_step_leaves_no_mark_on_the_weights(where, slices):
    result = onward.train(Poisoned(where=where), dir="run", nonfinite="skip", slices=slices, **EACH_STEP)

    assert tensors("run", 3) != tensors("run", 4) == tensors("run", 5) != tensors("run", 6)
    assert [(row["step"], len(row["examples"])) for row in metrics("run", "skipped")] == [(5, 8)]
    assert all(torch.isfinite(tensor).all() for tensor in result.model.state_dict().values())


@pytest.mark.slow
def test_a_run_that_skips_resumes_exactly_even_after_it_failed():
    onward.train(Poisoned(), dir="whole", nonfinite="skip")
    assert trained("run", task=Poisoned()).status == 1
    trained("run", task=Poisoned(), nonfinite="skip", kill_at=("step", 7)).killed()
    onward.train(Poisoned(), dir="run", nonfinite="skip")

    assert starts("run") == [0, 4, 6]
    assert_same_run("run", "whole")


def test_an_fp16_overflow_lowers_the_scale_and_is_no_failure():
    onward.train(Poisoned(where="gradient"), dir="run", precision="fp16", **EACH_STEP)

    before, after = (tensors("run", step)["model", "0.weight"] for step in (4, 5))
    assert before == after
    assert "grad_norm" not in metrics("run", "train")[4]
    assert saved("run")[-1] == 7
