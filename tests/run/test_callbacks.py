"""A user's callback sees each step once, and its state survives kills like any other."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import onward
import toy
from processes import call, die, rank, together
from runs import assert_same_run, checkpoint, metrics, starts
from trainer import toy as task


class GradientNorm(onward.Callback):
    def __init__(self, decay=0.5):
        self.decay, self.mean = decay, 0.0

    def on_step_end(self, run):
        norm = torch.nn.utils.get_total_norm([p.grad for p in run.tracked["model"].parameters()]).item()
        self.mean = self.decay * self.mean + (1 - self.decay) * norm
        run.log(norm=norm, mean_norm=self.mean, noise=torch.rand(()))


@dataclass
class Watched(task.Toy):
    def callbacks(self):
        return [GradientNorm()]


def own_loop(folder, kill_at=None):
    if kill_at and kill_at[0] == "save":
        doomed, replace = (checkpoint(folder, kill_at[1]) / "optimizer.safetensors").absolute(), os.replace
        os.replace = lambda source, target: die() if Path(target) == doomed else replace(source, target)
    toy.train(folder, kill_at=kill_at[1] if kill_at and kill_at[0] == "step" else None, norms=GradientNorm())


def in_a_task(folder, kill_at=None):
    task.train(folder, kill_at, task=Watched(), steps=12, log={"every": 1})


@pytest.mark.slow
@pytest.mark.parametrize("train", [own_loop, in_a_task])
def test_a_running_mean_is_exact_after_kills_before_during_and_after_a_save(train):
    call(train, "undisturbed").ok()
    for moment in [("step", 6), ("save", 6), ("step", 7)]:
        call(train, "killed", moment).killed()
    call(train, "killed").ok()

    assert starts("killed") == [0, 3, 3, 6]
    assert_same_run("undisturbed", "killed")
    mean, rows = 0.0, metrics("killed", "train")
    assert [row["step"] for row in rows] == list(range(1, 13))
    for row in rows:
        mean = (mean + row["norm"]) / 2
        assert row["mean_norm"] == mean > 0


class Diary(onward.Callback):
    def __init__(self):
        self.calls = []

    def on_start(self, run):
        self.calls.append(("start", run.step))

    def on_step_end(self, run):
        self.calls.append(("step", run.step))

    def on_log(self, run, split, values):
        self.calls.append((split, run.step, *values))
        run.log("echo", rows=1)

    def on_close(self, run):
        self.calls.append(("close", run.step))


def test_the_order_of_the_calls():
    objects, diary = toy.parts(), Diary()
    with onward.Run("run", log_every=2, diary=diary, **objects) as run:
        for batch in run.batches(toy.rows(), 4, steps=3):
            toy.learn(run, objects, batch)
        run.log("test", score=torch.tensor(1.0))

    steps = [("step", 1), ("step", 2), ("train", 2, "loss"), ("step", 3), ("train", 3, "loss")]
    assert diary.calls == [("start", 0), *steps, ("test", 3, "score"), ("close", 3)]
    assert len(metrics("run", "echo")) == 3


def test_a_step_that_raises_is_not_handed_over():
    diary = Diary()
    with pytest.raises(ZeroDivisionError):
        toy.train("run", in_step=lambda run, _: 1 / (1 - run.step), log_every=9, diary=diary)

    assert [name for name, *_ in diary.calls] == ["start", "step", "close"]


def test_on_a_resume_the_effects_of_on_start_are_undone():
    toy.train("run", steps=2, log_every=9, diary=Diary())
    toy.train("run", steps=3, log_every=9, diary=(diary := Diary()))

    assert [call for call in diary.calls if call[0] in ("start", "step")] == [
        ("start", 0),
        *(("step", step) for step in (1, 2, 3)),
    ]


def test_an_edited_setting_of_a_callback_takes_effect_and_one_may_be_added():
    toy.train("run", steps=2, norms=(first := GradientNorm()))
    toy.train("run", steps=3, norms=(second := GradientNorm(decay=1.0)), extra=onward.Callback())
    toy.train("run", steps=4, norms=GradientNorm(decay=1.0))

    assert second.mean == first.mean > 0


def test_around_the_users_own_loader_it_is_called_once_an_epoch():
    objects, diary = toy.parts(), Diary()
    with onward.Run("run", diary=diary, **objects) as run:
        for _ in run.epochs(2):
            for batch in DataLoader(toy.rows(), 4):
                toy.learn(run, objects, batch)

    assert [step for name, step, *_ in diary.calls if name == "step"] == [5, 10]


class StopOnLowLoss(onward.Callback):
    def __init__(self):
        self.losses = []

    def on_log(self, run, split, values):
        if split == "train":
            self.losses.append(values["loss"])
        if len(self.losses) == 3 and rank() == 0:
            run.finish()


@dataclass
class Stopping(task.Toy):
    def callbacks(self):
        return [StopOnLowLoss()]


@pytest.mark.slow
def test_every_process_gets_the_reduced_rows_and_one_may_end_the_run():
    one = call(task.train, "one", task=Stopping(), slices=2).ok()
    together(2, task.train, "two", task=Stopping(), slices=2).ok()

    assert one.value["step"] == 12
    assert_same_run("one", "two")


class Distance(onward.Callback):
    def on_start(self, run):
        self.first = run.tracked["model"][0].weight.detach().clone()

    def on_step_end(self, run):
        run.log(distance=(run.tracked["model"][0].weight - self.first).norm())


def test_what_on_start_has_taken_from_the_weights_is_that_of_the_first_start():
    toy.train("whole", steps=4, distance=Distance())
    for steps in (2, 4):
        toy.train("resumed", steps=steps, distance=Distance())

    assert metrics("resumed") == metrics("whole")


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"on_epoch_end": print}, "on_epoch_end would never be called"),
        ({"state_dict": dict}, "both state_dict"),
        ({"on_step_end": lambda _, run: run.log(loss=100.0)}, "`loss`, which the step logs too"),
    ],
)
def test_a_mistake_in_a_callback_is_refused(methods, words):
    with pytest.raises(onward.OnwardError, match=words):
        toy.train("run", mine=type("Mine", (onward.Callback,), methods)())


def test_callbacks_are_given_one_by_one_to_a_run_and_as_a_list_by_a_task():
    class Wrong(task.Toy):
        def callbacks(self):
            return [GradientNorm]

    with pytest.raises(onward.OnwardError, match="must return a list of"):
        onward.train(Wrong(), dir="run")
    with pytest.raises(onward.OnwardError, match="a keyword of its own"):
        onward.Run("run", callbacks=[GradientNorm()])
