"""Best checkpoints, early stopping, milestones and the moving average."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import onward
from commands import status
from processes import together
from runs import assert_same_run, manifest, metrics, saved, starts, tensors
from trainer.toy import Toy, train, trained

UP_AND_DOWN = [0, 3, 1, 5, 4, 2, 5, 0, 0, 0, 0]


@dataclass
class Scripted(Toy):
    def metrics(self, outputs):
        return {"score": UP_AND_DOWN[onward.now().step], "late/ness": onward.now().step}


EACH_STEP = {"task": Scripted(), "steps": 10, "checkpoint": {"keep": 1, "every": 1}}


@pytest.mark.slow
def test_the_top_few_by_several_scores_survive_retention_and_kills():
    options = EACH_STEP | {"eval": {"every": 1, "best": {"score": "max", "late/ness": "min"}, "top": 3}}
    trained("whole", **options).ok()
    for step in (4, 7):
        trained("run", kill_at=("step", step), **options).killed()
    trained("run", **options).ok()

    earliest = {"best-late_ness": 0, "best-late_ness-2": 1, "best-late_ness-3": 2}
    assert manifest("run")["kept"] == {"best": 3, "best-2": 6, "best-3": 4, **earliest}
    assert saved("run") == [0, 1, 2, 3, 4, 6, 10]
    assert metrics("run", "test")[0]["checkpoint"] == 3
    assert starts("run") == [0, 3, 6]
    assert_same_run("run", "whole")


def test_a_checkpoint_that_drops_out_of_the_top_is_released():
    train("run", **EACH_STEP, eval={"every": 1, "best": "score", "top": 2})

    assert saved("run") == [3, 6, 10]


def test_a_model_keeps_a_best_of_its_own():
    train("run", **EACH_STEP, eval={"every": 1, "best": "score"}, models={"3": {"best": "late/ness"}})

    assert manifest("run")["kept"] == {"best": 3, "best-3": 10}


def test_the_training_loss_can_pick_the_best_with_no_validation_data():
    task = Toy(editions={"valid": None})
    result = onward.train(task, dir="run", eval={"best": "train_loss"}, log={"every": "1epoch"})

    by_epoch = {row["step"]: row["loss"] for row in metrics("run", "train")}
    assert {row["step"]: row["train_loss"] for row in metrics("run", "valid")} == pytest.approx(by_epoch)
    assert manifest("run")["kept"] == {"best": min(by_epoch, key=by_epoch.get)}
    assert result.scores["valid"]["train_loss"] == pytest.approx(min(by_epoch.values()))


@pytest.mark.slow
@pytest.mark.parametrize("kill_at", [("step", 4), ("step", 6), ("score", 6)], ids=str)
def test_patience_survives_a_kill(kill_at):
    options = EACH_STEP | {"eval": {"every": 1, "best": "score", "patience": 3}}
    assert trained("whole", **options).ok().value["step"] == 6
    trained("run", kill_at=kill_at, **options).killed()
    for _ in range(2):
        trained("run", **options).ok()

    assert starts("run")[1] >= 3
    assert status("run")["finished"]
    assert_same_run("run", "whole")


def test_more_patience_lets_a_stopped_run_go_on():
    def start(patience, **options):
        settings = {"every": 1, "best": "score", "patience": patience}
        return onward.train(Scripted(), dir="run", steps=10, eval=settings, **options).step

    assert [start(3), start(3, seed=1, accept_changes=True), start(5, seed=1, accept_changes=True)] == [
        6,
        6,
        8,
    ]


@pytest.mark.parametrize(("milestones", "steps"), [(10, [10, 20]), ([3, "2epochs"], [3, 14])])
def test_milestones_are_kept_for_good(milestones, steps):
    task = Toy(editions={"valid": None})
    onward.train(task, dir="run", steps=21, checkpoint={"keep": 1, "milestones": milestones})
    onward.train(task, dir="run", steps=28, checkpoint={"keep": 1})

    assert saved("run") == [*steps, 28]


def test_validation_at_listed_steps_with_its_own_batches_and_on_part_of_the_training_data():
    class Noting(Toy):
        def loss(self, model, batch):
            sizes.update([] if model.training else [len(batch[-1])])
            return onward.Loss(super().loss(model, batch).terms, outputs={"ids": batch[-1]})

        def metrics(self, outputs):
            return {"closeness": 0, "ids": outputs["ids"].tolist()}

    sizes = set()
    settings = {"every": 10, "at": [3, "1epoch"], "batch_size": 15, "train": True}
    onward.train(Noting(editions={"test": None}), dir="run", steps=12, eval=settings)

    rows = metrics("run", "train_part")
    assert (
        [row["step"] for row in rows] == [row["step"] for row in metrics("run", "valid")] == [0, 3, 7, 10, 12]
    )
    assert sizes == {15, 5}
    assert all(row["ids"] == rows[0]["ids"] for row in rows)
    assert len(set(rows[0]["ids"])) == 20 < max(rows[0]["ids"])


def weight(step, owner="model", name="3.weight"):
    return np.frombuffer(tensors("run", step)[owner, name]["data"], np.float32)


def test_the_moving_average_is_numpys_and_is_what_gets_scored():
    class Peeking(Toy):
        def loss(self, model, batch):
            return onward.Loss(super().loss(model, batch).terms, {"first": model[3].weight[0, 0]})

    every = {"every": 1, "keep": 99}
    result = onward.train(Peeking(peak=7), dir="run", steps=9, ema=0.8, checkpoint=every)
    onward.train(Peeking(peak=7), dir="plain", steps=9, checkpoint=every)

    expected = np.average([weight(step) for step in range(1, 8)], axis=0, weights=0.8 ** np.arange(7)[::-1])
    average = weight(7, "ema", "weights.3.weight")
    np.testing.assert_allclose(average, expected, rtol=1e-5)
    assert result.model[3].weight.detach().numpy().tobytes() == average.tobytes()
    assert metrics("run", "valid")[1]["first"] == metrics("run", "test")[0]["first"] == average[0]
    assert metrics("run", "train") == metrics("plain", "train")


def test_an_average_of_bf16_weights_does_not_round_its_changes_away():
    class Narrow(Toy):
        def model(self):
            return super().model().bfloat16()

        def collate(self, examples):
            inputs, *rest = super().collate(examples)
            return inputs.to(torch.bfloat16), *rest

    onward.train(Narrow(), dir="run", steps=2, ema=0.999)

    assert tensors("run")["ema", "weights.3.weight"]["dtype"] == "F32"


EVERYTHING = {
    "task": Toy(peak=6),
    "slices": 2,
    "ema": 0.9,
    "phases": [{"steps": 5, "freeze": "0"}, {"steps": 30, "lr": 0.01}],
    "schedule": {"name": "plateau", "patience": 0, "factor": 0.5},
    "models": {"3": {"optimizer": {"name": "lamb"}, "best": "loss"}},
    "eval": {"every": 3, "patience": 4},
}


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["replicate", "fsdp"])
def test_all_of_it_together_resumes_exactly(parallel):
    def start(folder, kill_at=None):
        return train(folder, kill_at, parallel=parallel, **EVERYTHING)["step"]

    assert together(2, start, "whole").ok()[0].value == 18
    together(2, start, "run", ("step", 5)).killed()
    for step in (11, None):
        together(2 if parallel == "fsdp" else 1, start, "run", ("step", step))

    assert starts("run") == [0, 3, 9]
    assert_same_run("run", "whole")
