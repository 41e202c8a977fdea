"""A failure or a stop between steps saves the last boundary, but only where its state is whole."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import onward
import toy
from processes import Process, call, die, rank, together
from runs import assert_same_run, events, saved, starts
from trainer.toy import Toy, train


class Rows:
    def __init__(self, bad=None, is_counting=False):
        self.rows, self.bad, self.is_counting, self.reads = toy.rows(40), bad, is_counting, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads += self.is_counting
        if onward.now().step == 7 and self.bad == "raises":
            raise OSError("unreadable")
        if onward.now().step == 7 and self.bad == "hangs":
            Path("hanging").touch()
            time.sleep(600)
        return self.rows[index] * torch.rand(()) + self.reads


def own_loop(folder, data, **options):
    toy.train(folder, data=data, save_every=1000, log_every=5, **options)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_from_the_data_keeps_all_steps(workers):
    own_loop("twin", Rows())
    failed = call(own_loop, "run", Rows("raises"), workers=workers)
    call(own_loop, "run", Rows()).ok()

    assert "saved step 7" in failed.err
    assert failed.err.rstrip().endswith("OSError: unreadable")
    assert starts("run") == [0, 7]
    assert_same_run("run", "twin")


def test_data_that_changes_as_it_is_read_is_not_saved_half_way():
    assert call(own_loop, "run", Rows("raises", is_counting=True)).status == 1
    assert saved("run") == [0]


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "time_limit"), [(1, None), (0, None), (1, "3s")])
def test_a_stop_does_not_wait_for_a_batch_that_hangs(workers, time_limit):
    own_loop("twin", Rows())
    process = Process(own_loop, "run", Rows("hangs"), workers=workers, time_limit=time_limit)
    if not time_limit:
        process.wait_until(lambda: Path("hanging").exists() and saved("run"))
        time.sleep(0.5)
        os.kill(process.pid, signal.SIGTERM)

    assert process.wait().status == 128 + (signal.SIGALRM if time_limit else signal.SIGTERM)
    call(own_loop, "run", Rows()).ok()
    assert_same_run("run", "twin")
    assert starts("run")[-1] == events("run", "stop")[0]["step"]


@dataclass
class Failing(Toy):
    """The environment says what goes wrong, and is no setting."""

    def loss(self, model, batch):
        loss, step, plan = super().loss(model, batch), onward.now().step, os.environ.get("PLAN", "")
        if "counts" in plan:
            self.calls = getattr(self, "calls", 0) + 1
        if "writes" in plan and model.training:
            model[0].weight.data.mul_(0.99)
        if "step" in plan and step == 9 and model.training and self.is_last_slice():
            model.eval()
            raise torch.OutOfMemoryError
        if "score" in plan and step == 14 and not model.training:
            model[0].weight.data[0, 0] += "swaps" in plan
            raise KeyError("label")
        if "dies" in plan and step == 9 and rank() == 1:
            die()
        return loss

    def is_last_slice(self):
        marker = Path(f"first-slice-{os.getpid()}")
        return marker.exists() or marker.touch()


def train_task(folder, plan="", ema=0.9):
    os.environ["PLAN"] = plan
    train(
        folder,
        task=Failing(),
        slices=2,
        epochs=3,
        ema=ema,
        eval={"best": "loss"},
        checkpoint={"every": 1000},
    )


@pytest.mark.slow
def test_the_trainer_keeps_all_steps_before_a_failed_pass_or_validation():
    call(train_task, "twin").ok()
    assert "OutOfMemoryError" in call(train_task, "run", "step").err
    assert "KeyError" in call(train_task, "run", "score").err
    call(train_task, "run").ok()

    assert starts("run") == [0, 9, 14]
    assert_same_run("run", "twin")


@pytest.mark.parametrize("habit", ["counts", "writes"])
def test_a_pass_that_changes_state_is_never_saved_half_way(habit):
    assert "OutOfMemoryError" in call(train_task, "run", f"step {habit}").err
    assert 9 not in saved("run")


def test_a_validation_that_fails_with_other_weights_in_place_is_not_saved():
    assert "KeyError" in call(train_task, "run", "score swaps", ema=None).err
    assert 14 not in saved("run")


@pytest.mark.slow
def test_a_survivor_saves_when_another_process_dies():
    call(train_task, "twin").ok()
    together(2, train_task, "run", "dies").killed()
    together(2, train_task, "run").ok()

    assert starts("run") == [0, 9]
    assert_same_run("run", "twin")
