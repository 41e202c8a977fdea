from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from torch import nn

import onward
from processes import call
from runs import assert_same_run, metrics, starts, tensors
from trainer.toy import Toy, disturb, train


@dataclass
class Staged(onward.Task):
    """Its setting is read by the data set as it is built, by collate, and by the loss."""

    level: int = 0
    size: int = 8
    defaults: ClassVar = {"batch_size": 4, "log": {"every": 1}, "checkpoint": {"every": 1, "keep": 99}}

    def model(self):
        return nn.ModuleDict(
            {"body": nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2)), "head": nn.Linear(2, 1)}
        )

    def data(self, split):
        return [self.level] * self.size if split != "test" else None

    def collate(self, examples):
        return examples[0], self.level

    def loss(self, model, batch):
        disturb("step" if model.training else "score", onward.now().step + model.training)
        loss = (model["head"](model["body"](torch.randn(4, 1))) - 1).square().sum()
        return onward.Loss({"loss": loss}, {"data": batch[0], "collate": batch[1], "level": self.level})


PHASES = [{"freeze": "body", "lr": 0.1}, {"task": {"level": 1}, "lr": 0.01}, {"task": {"level": "2"}}]


def phases(unit, length):
    return [phase | {unit: length} for phase in PHASES]


@pytest.mark.parametrize(("unit", "length"), [("steps", 2), ("epochs", 1)])
@pytest.mark.parametrize("workers", [0, 2])
def test_phases_change_the_rate_what_is_frozen_and_the_task(unit, length, workers):
    call(train, "run", task=Staged(), phases=phases(unit, length), workers=workers).ok()

    columns = [
        [row[name] for name in ("phase", "lr", "data", "collate", "level")] for row in metrics("run", "train")
    ]
    assert columns == [[1, 0.1, 0, 0, 0]] * 2 + [[2, 0.01, 1, 1, 1]] * 2 + [[3, 0.001, 2, 2, 2]] * 2
    assert {(row["collate"], row["level"]) for row in metrics("run", "valid")} == {(0, 0)}
    for key in ("body.0.weight", "body.1.running_mean"):
        first, frozen, thawed = (tensors("run", step)["model", key] for step in (0, 2, 3))
        assert first == frozen != thawed


@pytest.mark.slow
def test_a_resume_lands_in_the_right_phase():
    options = {"task": Staged(), "phases": phases("steps", 2), "checkpoint": {"leave_out_frozen": True}}
    call(train, "whole", **options).ok()
    for step in range(2, 7):
        call(train, "run", ("step", step), **options).killed()
    call(train, "run", **options).ok()

    assert starts("run") == [0, 1, 2, 3, 4, 5]
    assert_same_run("run", "whole")


def test_the_last_phase_lasts_to_the_end_of_the_run():
    onward.train(
        Toy(), dir="run", phases=[{"epochs": 1, "lr": 0.5}, {}], schedule={"warmup": 0}, log={"every": 7}
    )

    assert [row["lr"] for row in metrics("run", "train")] == [0.5, 0.02, 0.02, 0.02]


def test_an_accepted_freeze_takes_hold_at_once():
    onward.train(Staged(), dir="run", steps=2)
    onward.train(Staged(), dir="run", steps=4, freeze=["body.*"], accept_changes=True)

    assert tensors("run", 2)["model", "body.0.weight"] == tensors("run", 4)["model", "body.0.weight"]
    assert tensors("run", 2)["model", "head.weight"] != tensors("run", 4)["model", "head.weight"]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ([{"steps": 1}, {"epochs": 1}], "every phase its steps"),
        ([{}, {"steps": 1}], "Only the last"),
        ([{"steps": 1, "task": {"levl": 1}}], "Did you mean phases.task.level"),
        ([{"steps": 1, "task": {"level": "high"}}], "phases.task.level is 'high'"),
        ([{"steps": 1, "task": {"size": 9}}], "changes the number of training examples"),
        ([{"steps": 1, "freeze": "bdy"}], "matches no tensor"),
    ],
    ids=str,
)
def test_a_mistake_in_a_later_phase_is_refused_at_the_start(tmp_path, wrong, message):
    with pytest.raises(onward.OnwardError, match=message):
        onward.train(Staged(), dir="run", phases=[{"steps": 2}, *wrong])

    assert not (tmp_path / "run").exists()
