import pytest
import torch
from torch.optim import lr_scheduler

import onward
from onward.trainer.optim.schedules import Schedule, ScheduleSettings, watch_for_plateau
from runs import assert_same_run, metrics, starts
from trainer.toy import STEPS_AN_EPOCH, Toy, trained

TOTAL = 40


def theirs(build):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler, rates = build(optimizer), []
    for _ in range(TOTAL):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def from_transformers(name, *arguments, **options):
    def build(optimizer):
        from transformers import optimization

        return getattr(optimization, name)(optimizer, *arguments, **options)

    return build


@pytest.mark.parametrize(
    ("settings", "build"),
    [
        ({"warmup": 5}, from_transformers("get_constant_schedule_with_warmup", 5)),
        ({"name": "linear", "warmup": 0.11}, from_transformers("get_linear_schedule_with_warmup", 5, TOTAL)),
        ({"name": "cosine", "warmup": "10%"}, from_transformers("get_cosine_schedule_with_warmup", 4, TOTAL)),
        ({"name": "cosine", "floor": 0.1}, lambda o: lr_scheduler.CosineAnnealingLR(o, TOTAL, 0.1)),
        ({"name": "linear", "floor": 0.2}, lambda o: lr_scheduler.LinearLR(o, 1, 0.2, TOTAL)),
        ({"name": "inverse_sqrt", "warmup": 6}, from_transformers("get_inverse_sqrt_schedule", 6)),
        ({"name": "inverse_sqrt"}, from_transformers("get_inverse_sqrt_schedule", 0)),
        ({"name": "wsd", "warmup": 4, "decay": 0.25}, from_transformers("get_wsd_schedule", 4, 10, TOTAL)),
        ({"name": "step", "every": 7, "factor": 0.5}, lambda o: lr_scheduler.StepLR(o, 7, 0.5)),
        ({"name": "step", "at": [5, 0.5]}, lambda o: lr_scheduler.MultiStepLR(o, [5, 20])),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_schedule_is_that_of_torch_or_transformers(settings, build):
    schedule = Schedule(ScheduleSettings(**settings), TOTAL, None)

    assert [schedule.factor(step) for step in range(TOTAL)] == pytest.approx(theirs(build), rel=1e-12)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("patience", [0, 2])
def test_the_plateau_is_that_of_torch(mode, patience):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, mode, 0.5, patience, eps=0)
    schedule, state = Schedule(ScheduleSettings(name="plateau", factor=0.5), TOTAL, None), {}
    walk = torch.randn(60, generator=torch.Generator().manual_seed(1)).mul(0.0004).cumsum(0).exp()
    walk = 2 - walk if mode == "max" else walk

    for score in walk.tolist():
        scheduler.step(score)
        watch_for_plateau(state, score, mode, patience)
        assert schedule.factor(0, state.get("drops", 0)) == optimizer.param_groups[0]["lr"]
    assert 2 < state["drops"] < 59


def rates(folder):
    return [row["lr"] for row in metrics(folder, "train")]


@pytest.mark.parametrize(
    ("warmup", "steps"),
    [("2epochs", 2 * STEPS_AN_EPOCH), ("0.5epoch", 4), ("62examples", 8), ("1e1", 10), (0.25, 4)],
)
def test_a_warm_up_can_be_given_in_any_unit(warmup, steps):
    onward.train(Toy(), dir="run", steps=16, schedule={"warmup": warmup}, log={"every": 1})

    assert rates("run").index(0.02) == steps


def test_an_epoch_can_be_a_fixed_number_of_examples():
    onward.train(Toy(), dir="run", epochs=6, epoch_size=20, schedule={"warmup": "1epoch"}, log={"every": 1})

    rows = metrics("run", "train")
    ids = [index for row in rows for index in row["ids"]]
    assert [len(row["ids"]) for row in rows] == [8, 8, 4] * 6
    assert sorted(ids[:54]) == sorted(ids[54:108]) == list(range(54))
    assert [row["step"] for row in metrics("run", "valid")] == list(range(0, 19, 3))
    assert (rates("run").index(0.02), rows[-1]["examples"]) == (3, 120)


@pytest.mark.slow
def test_a_plateau_is_waited_out_across_kills():
    options = {"task": Toy(peak=4), "eval": {"every": 2}, "steps": 18, "log": {"every": 1}}
    options["schedule"] = {"name": "plateau", "warmup": 0, "patience": 1, "factor": 0.5}
    trained("whole", **options).ok()
    for step in (8, 11):
        trained("run", kill_at=("step", step), **options).killed()
    trained("run", **options).ok()

    assert rates("run") == [0.02] * 8 + [0.01] * 4 + [0.005] * 4 + [0.0025] * 2
    assert starts("run") == [0, 6, 9]
    assert_same_run("run", "whole")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schedule": {"warmup": "5min"}}, "schedule.warmup is '5min'. Give steps"),
        ({"schedule": {"name": "step"}}, "goes with schedule.every"),
        ({"schedule": {"name": "plateau", "metric": "closenes"}}, "Did you mean closeness"),
        ({"schedule": {"name": "plateau"}, "task": Toy(editions={"valid": None})}, "no validation data"),
    ],
)
def test_a_mistake_in_a_schedule_is_named(tmp_path, settings, message):
    with pytest.raises(onward.OnwardError, match=message):
        onward.train(settings.pop("task", Toy()), dir="run", **settings)

    assert not (tmp_path / "run").exists()
