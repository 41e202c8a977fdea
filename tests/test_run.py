"""How loops begin and end, and what they log."""

import json
from pathlib import Path

import pytest
import torch

import onward
import toy
from onward.tools.status import read_status
from processes import call, die
from runs import assert_same_run, events, manifest, metrics, saved, starts


def test_a_run_counts_steps_batches_and_epochs():
    with onward.Run("run") as run:
        seen = [(run.epoch, run.batch_index, run.step) for _ in run.batches(range(5), 2, epochs=2)]

    assert seen == [(0, 0, 0), (0, 1, 1), (0, 2, 2), (1, 0, 3), (1, 1, 4), (1, 2, 5)]
    assert (run.epoch, run.step) == (2, 6)
    assert saved("run") == [0, 6]
    assert (
        json.loads(Path("run/run.json").read_text()).items() >= {"format": 1, "seed": 0, "slices": 1}.items()
    )


def test_a_finished_run_can_be_made_longer():
    toy.train("whole", 12)
    toy.train("run", 7)
    toy.train("run", 12)

    assert_same_run("run", "whole")


def test_a_loop_with_no_data_draws_the_same_numbers_after_a_restart():
    def draws(folder, steps):
        with onward.Run(folder, seed=3) as run:
            return [(step, torch.rand(()).item()) for step in run.batches(steps=steps)]

    assert draws("run", 2) + draws("run", 5) == draws("whole", 5)


def test_the_seed_defaults_to_the_one_given_to_onward_seed():
    onward.seed(5)
    with onward.Run("run") as run:
        list(run.batches(steps=1))

    assert manifest("run")["identity"]["seed"] == 5


def short_epochs(folder, kill_at=None):
    objects = toy.parts()
    with onward.Run(folder, save_every=1, threads=1, **objects) as run:
        for epoch in run.epochs(9):
            for batch in run.batches(toy.rows(), 4):
                toy.learn(run, objects, batch)
                if run.step == kill_at:
                    toy.settle(run)
                    die()
                if run.batch_index == 1:
                    break
            run.log("valid", epoch=epoch)
            run.state["patience"] = run.state.get("patience", 3) - 1
            if not run.state["patience"]:
                run.finish()


@pytest.mark.parametrize("kill_at", [1, 2, 5])
def test_break_ends_the_epoch_and_finish_ends_the_run_for_good(kill_at):
    short_epochs("whole")
    call(short_epochs, "run", kill_at).killed()
    short_epochs("run")
    short_epochs("run")

    assert [(row["step"], row["epoch"]) for row in metrics("run", "valid")] == [(2, 0), (4, 1), (6, 2)]
    assert starts("run") == [0, kill_at, 6]
    assert read_status("run")["finished"]
    assert_same_run("run", "whole")


@pytest.mark.parametrize("how", ["finish", "finish, break", "break, finish"])
def test_early_stopping_inside_a_step_saves_that_step(how):
    def train():
        with onward.Run("run") as run:
            for step in run.batches(steps=10):
                run.state["last"] = step
                if step == 3 and how.startswith("finish"):
                    run.finish()
                if step == 3 and "break" in how:
                    break
            if how.endswith(", finish"):
                run.finish()
        return run.step, run.state

    assert train() == train() == (4, {"last": 3})
    assert saved("run") == [0, 4]


def test_what_is_logged_after_the_loop_is_not_doubled_by_a_rerun():
    for _ in range(2):
        with onward.Run("run") as run:
            list(run.batches(steps=2))
            run.log("test", score=torch.rand(()))
            run.keep("final")

    assert len(metrics("run", "test")) == 1
    assert manifest("run")["kept"] == {"final": 2}


def test_training_values_are_averaged_over_the_window_and_others_are_not():
    with onward.Run("run", log_every=3) as run:
        for step in run.batches(steps=4):
            run.log(loss=torch.tensor(2.0**step), note=f"n{step}")
            if step == 1:
                run.log("probe", value=float("inf"))

    assert metrics("run") == [
        {"step": 2, "split": "probe", "value": "Infinity"},
        {"step": 3, "split": "train", "loss": 7 / 3, "note": "n2"},
        {"step": 4, "split": "train", "loss": 8.0, "note": "n3"},
    ]


@pytest.mark.parametrize(("every", "steps"), [(4, [0, 4, 8, 10]), ("1epoch", [0, 5, 10]), ("1h", [0, 10])])
def test_saves_follow_the_interval(every, steps):
    toy.train("run", 10, save_every=every)

    assert [row["step"] for row in events("run", "save")] == steps


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda run: [list(run.batches(steps=1)) for _ in range(2)], "one training loop.*plain DataLoader"),
        (
            lambda run: [run.batches(range(4), 2) for _ in run.epochs(1) for _ in range(2)],
            "one training loop",
        ),
        (lambda run: run.batches(range(4), 2), "no length"),
        (lambda run: run.batches(epochs=2), "no data set has no epochs"),
        (lambda run: run.steps(range(4), 2, epochs=1, slices=0), "slices"),
        (lambda run: run.log(loss=torch.zeros(2)), r"`loss` has shape \[2\]"),
        (lambda run: run.log({"loss": 1}), "by name"),
        (lambda run: run.keep("last"), "cannot name a checkpoint"),
        (lambda run: (run.close(), run.batches(steps=1)), "is closed"),
        (lambda run: onward.Run("other", log_every="10min"), "cannot be a time"),
        (lambda run: onward.Run("other", save_evry=5), "`save_evry` is not an argument of Run"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with onward.Run("run") as run, pytest.raises(onward.OnwardError, match=message):
        mistake(run)

    assert not Path("other").exists()
