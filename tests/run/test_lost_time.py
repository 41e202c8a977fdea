"""How often a run saves by itself, and how it accounts for its time."""

import math
import time

import pytest

import internals
import onward
import toy
from commands import cli, status
from onward.checkpoint import cadence
from onward.checkpoint.cadence import SaveCost, choose_interval
from processes import call, die
from runs import events

HOUR = 3600


@pytest.mark.parametrize(
    ("cost", "uptime", "failures", "is_local", "seconds", "reason"),
    [
        (SaveCost(0.118, 0.5, 605e6), 3 * HOUR, 0, True, 50.5, "a failure is expected in 3.0 h"),
        (SaveCost(0.118, 0.5, 605e6), 30 * HOUR, 10, True, 50.5, "10 failures in 30 h"),
        (SaveCost(0.118, 0.5, 605e6), 1800, 9, True, 20, "to spare the disk"),
        (SaveCost(0.5, 0.5, 1e6), 1800, 9, True, math.sqrt(200), "9 failures in 30 min"),
        (SaveCost(0.118, 0.5, 605e6), 40, 0, True, 20, "to spare the disk"),
        (SaveCost(0.3, 3, 4e9), 3 * HOUR, 0, True, 320, "to spare the disk"),
        (SaveCost(2, 100, 1e12), 3 * HOUR, 1, True, 600, "to spare the disk"),
        (SaveCost(0.01, 90, 1e6), 3 * HOUR, 0, False, 180, "a write takes"),
        (SaveCost(0.01, 1, 1e6), 3 * HOUR, 0, False, 60, "bucket"),
        (SaveCost(0.001, 0.01, 1e3), 10, 3, True, 5, "the shortest"),
        (SaveCost(60, 60, 1e6), 300 * HOUR, 0, True, 1800, "a save costs 60 s"),
    ],
)
def test_the_interval_is_youngs_within_bounds(cost, uptime, failures, is_local, seconds, reason, monkeypatch):
    monkeypatch.setattr(cadence, "SHORTEST_SECONDS", 5)
    interval, why = choose_interval(cost, uptime, failures, is_local)

    assert interval == pytest.approx(seconds, abs=0.1)
    assert reason in why


def train(kill_at=None, **options):
    class Slow:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            time.sleep(0.01)
            return index

    with onward.Run("run", **options) as run:
        for _ in run.epochs(2):
            for _ in run.batches(Slow(), 1):
                time.sleep(0.04)
                run.log(done=1)
                if run.step == kill_at:
                    internals.settle(run)
                    die()
            time.sleep(0.1)


@pytest.mark.slow
def test_a_run_saves_by_itself_and_status_says_how_often_and_why():
    def until_saved_twice():
        internals.save_no_sooner_than(0.1)
        with onward.Run("run") as run:
            for _ in run.batches(steps=2000):
                time.sleep(0.02)
                if len(events("run", "save")) > 2:
                    run.finish()

    call(until_saved_twice).ok()

    assert 0 < events("run", "save")[1]["step"] < events("run", "save")[2]["step"] < 2000
    assert "saves every" in cli("status", "run")
    assert status("run")["save_every"]["reason"] != "as given"


@pytest.mark.slow
def test_all_of_the_wall_time_is_accounted_for():
    began = time.time()
    call(train, kill_at=15, save_every=10).killed()
    time.sleep(0.5)
    call(train, save_every=10).ok()
    wall, found = time.time() - began, status("run")
    seconds = found["seconds"]

    # A busy machine makes each longer, and their sum can be no longer than the whole.
    least = {"training": 0.8, "waiting for data": 0.2, "validating": 0.2, "redone": 0.29, "down": 0.4}
    assert [name for name in least if seconds[name] < least[name]] == []
    assert sum(seconds.values()) < wall + 0.05
    assert found["goodput"] == pytest.approx(
        (seconds["training"] + seconds["validating"]) / sum(seconds.values())
    )
    assert found["save_every"] == {"interval": "10 steps", "reason": "as given"}
    assert events("run", "finish")[-1]["failures"] == 1
    assert f"{found['goodput']:.1%} of 0:00:" in cli("status", "run")


def test_three_starts_that_fail_at_one_step_are_told_so():
    def start(step):
        def fail(run, _):
            assert run.step != step

        return call(toy.train, "run", in_step=fail).err

    said = [start(step) for step in (4, 7, 7, 7, 7)]

    assert ["the last three starts have all failed" in each for each in said] == [False] * 4 + [True]
    assert "at step 8 (AssertionError)" in said[-1]
