"""How loops begin and end, and what they log."""

import json
import os
import signal
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import internals
import onward
import toy
from commands import status
from processes import call, die
from runs import assert_same_run, events, manifest, metrics, saved, starts


def test_a_run_counts_steps_batches_and_epochs():
    with onward.Run("run") as run:
        seen = [(run.epoch, run.batch_index, run.step) for _ in run.batches(range(5), 2, epochs=2)]

    assert seen == [(0, 0, 0), (0, 1, 1), (0, 2, 2), (1, 0, 3), (1, 1, 4), (1, 2, 5)]
    assert (run.epoch, run.step) == (2, 6)
    assert saved("run") == [0, 6]
    assert (
        json.loads(Path("run/run.json").read_text()).items() >= {"format": 2, "seed": 0, "slices": 1}.items()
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
                    internals.settle(run)
                    die()
                if run.batch_index == 1:
                    break
            run.log("valid", epoch=epoch)
            run.state["patience"] = run.state.get("patience", 3) - 1
            if not run.state["patience"]:
                run.finish()


@pytest.mark.slow
@pytest.mark.parametrize("kill_at", [1, 2, 5])
def test_break_ends_the_epoch_and_finish_ends_the_run_for_good(kill_at):
    short_epochs("whole")
    call(short_epochs, "run", kill_at).killed()
    short_epochs("run")
    short_epochs("run")

    assert [(row["step"], row["epoch"]) for row in metrics("run", "valid")] == [(2, 0), (4, 1), (6, 2)]
    assert starts("run") == [0, kill_at, 6]
    assert status("run")["finished"]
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
        (
            lambda run: [run.batches(range(4), 2) for _ in run.epochs(1) for _ in range(2)],
            "An epoch has one `run.batches`.*plain DataLoader",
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


class Bar:
    """Holds on to the loop, as a named tqdm does."""

    def __init__(self, loop):
        self.loop = loop

    def __iter__(self):
        yield from self.loop


@pytest.mark.parametrize("ending", ["with", "close", "log", "exit"])
@pytest.mark.parametrize(("fault", "status"), [("unstorable", 2), ("signal", 128 + signal.SIGTERM)])
def test_what_goes_wrong_in_the_save_after_a_break_is_not_swallowed(ending, fault, status):
    def train():
        run = onward.Run("run")
        with run if ending == "with" else nullcontext():
            for _ in run.batches(steps=5):
                run.state.update(bad=object()) if fault == "unstorable" else os.killpg(0, signal.SIGTERM)
                run.finish()
                break
        {"close": run.close, "log": run.log}.get(ending, str)()
        print("went on")

    outcome = call(train)

    assert (outcome.status, "went on" in outcome.out) == (status, ending == "exit")
    assert "Exception ignored" not in outcome.err


def test_a_finish_on_the_way_out_of_an_exception_saves_nothing_even_under_a_bar():
    with pytest.raises(ZeroDivisionError), onward.Run("run") as run:
        bar = Bar(run.batches(steps=5))
        try:
            for step in bar:
                run.log(value=1 / (2 - step))
        finally:
            run.finish()

    assert saved("run") == [0]


def test_early_stopping_under_a_bar_saves_at_the_break():
    for _ in range(2):
        with onward.Run("run") as run:
            bar = Bar(run.batches(steps=5))
            for _ in bar:
                run.finish()
                break
            assert saved("run") == [0, 1]
            run.log("test", score=1)

    assert len(metrics("run", "test")) == 1


def test_a_loop_can_be_taken_in_stretches():
    with onward.Run("run") as run:
        steps = run.batches(steps=5)
        assert [list(islice(steps, 2)), next(steps), list(steps)] == [[0, 1], 2, [3, 4]]


def test_a_bare_break_says_what_is_not_saved(capsys):
    with onward.Run("run") as run:
        for step in run.batches(steps=5):
            if step == 2:
                break

    assert "left at step 3, and last saved at step 0" in capsys.readouterr().err


@pytest.mark.slow
def test_the_top_of_an_epoch_comes_to_the_same_after_a_restart():
    def train(folder, kill_at=None):
        objects, rng = toy.parts(), np.random.default_rng(0)
        with onward.Run(folder, save_every=1, rng=rng, **objects) as run:
            for _ in run.epochs(3):
                weight = run.state["weight"] = run.state.get("weight", torch.ones(())) / 2
                for batch in run.batches(toy.rows()[rng.permutation(20)[:12]], 4):
                    toy.learn(run, objects, batch * weight + rng.normal())
                    if run.step == kill_at:
                        internals.settle(run)
                        die()

    call(train, "whole").ok()
    for kill_at in (3, 4, 5):
        call(train, "run", kill_at).killed()
    call(train, "run").ok()

    assert starts("run") == [0, 3, 4, 5]
    assert_same_run("run", "whole")


class Asking:
    def __init__(self, ask):
        self.ask = ask

    def __len__(self):
        return 2

    def __getitem__(self, _index):
        return self.ask()


def test_a_worker_is_told_the_step_and_epoch_of_its_batch():
    def load(workers):
        with onward.Run(f"run{workers}") as run:
            return list(
                run.batches(Asking(lambda: (run.epoch, run.step)), 1, epochs=2, workers=workers, collate=list)
            )

    assert call(load, 1).ok().value == load(0) == [[(0, 0)], [(0, 1)], [(1, 2)], [(1, 3)]]


@pytest.mark.parametrize("what", ["`rng` is drawn from in a loader worker", "old copy of run.state"])
def test_a_worker_may_not_use_tracked_state(what):
    def load():
        rng = np.random.default_rng(0)
        run = onward.Run("run", rng=rng)
        list(run.batches(Asking(rng.random if "rng" in what else lambda: run.state), 1, epochs=1, workers=1))

    assert what in call(load).refused()


def test_one_runs_seed_is_not_the_next_ones_default():
    onward.seed(0)
    for folder, seed in (("a", 5), ("b", None)):
        with onward.Run(folder, seed=seed) as run:
            list(run.batches(steps=1))

    assert manifest("b")["identity"]["seed"] != 5


@pytest.mark.parametrize("name", ["file/run", "x" * 5000, "a\0b"], ids=["below a file", "too long", "null"])
def test_a_name_that_no_folder_can_have_is_bad_input(name):
    Path("file").touch()

    with pytest.raises(onward.OnwardError, match="cannot be a folder") as refusal:
        onward.Run(name)

    assert refusal.value.exit_status == 2


def test_several_threads_add_in_one_order_while_the_run_is_open():
    def gradients():
        table, rows = torch.zeros(8, requires_grad=True), torch.randint(8, (200_000,))
        weights = torch.randn(len(rows))
        alone = torch.autograd.grad(table[rows], table, weights)[0]
        with onward.Run("run", threads=4):
            shared = torch.autograd.grad(table[rows], table, weights)[0]
        return alone.equal(shared), torch.are_deterministic_algorithms_enabled()

    assert call(gradients).ok().value == (True, False)
