"""Accepted changes and longer runs, where the trainer's features meet."""

import math

import pytest

import onward
from onward.trainer.optim.schedules import watch_for_plateau
from runs import manifest, metrics, tensors
from trainer.toy import Toy


def train(folder="run", task=None, **settings):
    return onward.train(task or Toy(), dir=folder, **settings)


def change(task=None, **settings):
    return train(task=task, accept_changes=True, **settings)


def weight(name, step=None):
    return tensors("run", step)["model", name]["data"]


@pytest.mark.slow
def test_an_average_that_is_turned_on_starts_from_the_trained_weights():
    before = train(steps=14).scores

    assert change(steps=28, ema=0.9).scores == before
    assert onward.load("run")[3].weight.detach().numpy().tobytes() == weight("3.weight", 14)


@pytest.mark.slow
@pytest.mark.parametrize("later", [{}, {"ema": 0.9, "freeze": "0"}], ids=str)
def test_the_best_is_tested_with_the_average_that_it_was_validated_with(later):
    before = train(steps=21, ema=0.9).scores

    assert change(steps=28, **later).scores == before


@pytest.mark.slow
def test_a_best_that_left_out_what_was_trained_later_can_be_gone_back_to():
    phases = [{"epochs": 3, "freeze": "0"}, {"epochs": 1}]

    assert (
        train(phases=phases, checkpoint={"leave_out_frozen": True}).scores == train("b", phases=phases).scores
    )


def test_groups_of_the_same_sizes_take_their_new_members():
    train(steps=7, optimizer={"groups": {"match": "1", "lr_scale": 0}})
    change(steps=14, optimizer={"groups": {"match": "3", "lr_scale": 0}}, checkpoint={"keep": 9})

    assert weight("3.weight", 7) == weight("3.weight")
    assert weight("1.weight", 7) != weight("1.weight")


@pytest.mark.slow
def test_what_the_task_no_longer_freezes_is_trained():
    train(task=Toy(frozen=True), steps=7)
    frozen = weight("0.weight")
    change(steps=14)

    assert weight("0.weight") != frozen


@pytest.mark.slow
def test_a_run_made_longer_has_the_plateaus_and_the_patience_of_one_that_was_not():
    settings = {"task": Toy(peak=7), "schedule": {"name": "plateau", "patience": 1}, "eval": {"patience": 4}}
    train(steps=10, **settings)

    assert train(steps=50, **settings).step == train("whole", steps=50, **settings).step == 35
    assert tensors("run") == tensors("whole")


@pytest.mark.slow
def test_a_schedule_in_epochs_outlasts_a_new_batch_size():
    settings = {
        "schedule": {"name": "step", "every": "1epoch", "factor": 0.5, "warmup": 0},
        "log": {"every": "1epoch"},
    }
    train(epochs=2, **settings)
    change(epochs=4, batch_size=27, **settings)

    assert [row["lr"] for row in metrics("run", "train")] == [0.02, 0.01, 0.005, 0.0025]


@pytest.mark.slow
def test_a_plateau_forgets_the_record_of_another_score():
    plateau = {"name": "plateau", "patience": 0}
    train(task=Toy(peak=100), steps=7, schedule=plateau | {"metric": "loss"})
    change(task=Toy(peak=100), steps=35, schedule=plateau | {"metric": "closeness"})

    assert metrics("run", "train")[-1]["lr"] == 0.02


def test_a_plateau_gets_over_an_infinite_first_score():
    state = {}

    assert not any(watch_for_plateau(state, score, "min", 1) for score in (math.inf, 14, 7, 4))


def test_the_order_of_the_scores_is_part_of_the_run():
    train(steps=1, eval={"best": {"closeness": "max", "loss": "min"}})

    with pytest.raises(onward.OnwardError, match="cannot resume"):
        train(steps=1, eval={"best": {"loss": "min", "closeness": "max"}})


def test_an_optimizer_whose_new_setting_needs_other_state_starts_afresh(capsys):
    train(steps=7, optimizer={"name": "torch.optim.RMSprop"})
    change(steps=14, optimizer={"name": "torch.optim.RMSprop", "momentum": 0.9})

    assert "starts afresh" in capsys.readouterr().err


@pytest.mark.slow
def test_a_phase_can_be_added_through_the_run_folder(capsys):
    onward.train("digits", dir="run", threads=1, phases=[{"steps": 1}, {"steps": 1}])

    assert onward.train("run", phases=[{"steps": 1}] * 3, accept_changes=True).step == 3
    assert onward.train("run", steps=4, phases=[{"steps": 9}, {}], accept_changes=True).step == 4
    assert "ends before phase 2 begins" in capsys.readouterr().err
    onward.train("run", steps=5, phases=None, accept_changes=True)
    assert manifest("run")["identity"]["phases"] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": {"options": {"lr": 5}}}, "Set optimizer.lr instead"),
        ({"optimizer": {"name": "torch.optim.SparseAdam"}}, "makes gradients dense"),
        ({"optimizer": {"name": "lamb", "options": {"max_norm": "x"}}}, "trial step of Lamb failed"),
        ({"eval": {"best": {"loss": "low"}}}, "each with min or max"),
        ({"eval": {"top": 3}, "models": {"3": {"best": "loss"}, "0": None}}, "kept as best-3"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_a_folder_is_made(tmp_path, settings, message):
    with pytest.raises(onward.OnwardError, match=message):
        train(**settings)

    assert not (tmp_path / "run").exists()
