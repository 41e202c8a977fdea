"""`onward train --multirun`, whose points are ordinary runs."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import buckets
from commands import cli, status
from onward import OnwardError
from processes import Process, call, command, onward, together
from runs import assert_same_run, contents, events, saved, starts

# An imported module, so that a second run in one process would find what the first has left.
TASK = """
import os, time
from dataclasses import dataclass
from pathlib import Path
import torch
import internals, onward

runs, calls = internals.note_runs(), []

@dataclass
class Line(onward.Task):
    width: int = 4
    note: str = ""
    rows: Path | None = None

    defaults = {"steps": 6, "batch_size": 4, "dir": "grid", "checkpoint": {"every": 2}, "log": {"every": 1}}

    def model(self):
        calls.append("model")
        layers = [torch.nn.Linear(2, self.width), torch.nn.Dropout(0.2), torch.nn.Linear(self.width, 1)]
        return torch.nn.Sequential(*layers)

    def data(self, split):
        if self.rows and not self.rows.exists():
            raise onward.OnwardError(f"There is no file {self.rows.name}.")
        size = int(self.rows.read_text()) if self.rows else 12
        return None if split == "test" else torch.randn(size, 2) + len(calls)

    def loss(self, model, batch):
        if model.training and Path(order := f"pause-{self.width}-{onward.now().step}").exists():
            internals.settle(runs[0])
            Path(order).write_text(str(os.getpid()))
            while Path(order).exists() and not internals.has_a_signal(runs[0]):
                time.sleep(0.01)
        return (model(batch) - 1).square().mean()
"""
LINE = ("train", "line:Line")


@pytest.fixture(autouse=True)
def task(monkeypatch):
    Path("line.py").write_text(TASK)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


def folders():
    return sorted(path.name for path in Path("grid").iterdir())


def paused(width, step, *arguments):
    """A grid whose point of that width waits in that step, until it gets a signal."""
    (order := Path(f"pause-{width}-{step}")).touch()
    return Process(command, *LINE, "-m", *arguments).wait_until(order.read_text), order


@pytest.mark.slow
def test_a_killed_grid_goes_on_and_each_point_equals_its_run_alone():
    grid, order = paused(5, 3, "task.width=3,5")
    os.kill(grid.pid, signal.SIGKILL)  # and not its group
    grid.wait().killed()
    while status("grid/task.width=5")["state"] == "live":
        time.sleep(0.01)
    order.unlink()
    finished = contents("grid/task.width=3")

    onward(*LINE, "--multirun", "task.width=3,5").ok()
    onward(*LINE, "task.width=5", "dir=twin").ok()

    assert contents("grid/task.width=3") == finished
    assert starts("grid/task.width=5") == [0, 3]
    assert_same_run("grid/task.width=5", "twin")


@pytest.mark.slow
def test_points_outlast_new_values_new_keys_and_a_narrower_command():
    onward(*LINE, "-m", "optimizer.lr=1e-2,0.1").ok()
    onward(*LINE, "-m", "seed=range(2)", "optimizer.lr=choice(0.010)").ok()
    before = contents("grid")
    onward(*LINE, "-m", "optimizer.lr=0.1,0.01", "time_limit=1h").ok()

    assert contents("grid") == before
    assert folders() == ["optimizer.lr=0.01", "optimizer.lr=0.01,seed=1", "optimizer.lr=0.1"]

    onward(*LINE, "-m", "optimizer.lr=0.01", "seed=1", "steps=8").ok()

    assert starts("grid/optimizer.lr=0.01,seed=1") == [0, 6]


@pytest.mark.slow
def test_a_failed_point_loses_no_other_and_status_compares_them():
    outcome = onward(*LINE, "-m", "optimizer.lr=1e30,0.1")

    assert outcome.status == 1
    assert outcome.err.endswith("points failed. The same command tries them again.\n  optimizer.lr=1e30\n")
    good, bad = status("grid")
    assert (good["state"], bad["state"]) == ("finished", "failed")
    assert (good["settings"], bad["settings"]) == ({"optimizer.lr": 0.1}, {"optimizer.lr": 1e30})
    assert good["score"] == {"loss": good["best"]["valid"]["loss"]}

    shown = [sys.executable, "-X", "importtime", "-m", "onward", "status", "grid"]
    done = subprocess.run(shown, capture_output=True, text=True, check=True)
    heading, row, _ = (re.split("   +", line) for line in done.stdout.splitlines())
    assert (heading[3:5], row[3:5]) == (
        ["optimizer.lr", "best"],
        ["0.1", f"loss {good['score']['loss']:.4g}"],
    )
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "stop"),
    [(os.kill, signal.SIGTERM), (os.kill, signal.SIGINT), (os.killpg, signal.SIGINT)],
    ids=["SIGTERM", "SIGINT", "Ctrl-C"],
)
def test_a_signal_saves_the_point_and_ends_the_grid(send, stop):
    grid, _ = paused(3, 2, "task.width=3,5", "checkpoint.every=100")
    send(grid.pid, stop)
    outcome = grid.wait()

    assert outcome.status == 128 + stop
    assert outcome.err.count("Another Ctrl-C") == (stop == signal.SIGINT)
    assert folders() == ["task.width=3"]
    assert [(row["step"], row["reason"]) for row in events("grid/task.width=3", "stop")] == [(3, stop.name)]


@pytest.mark.slow
def test_the_time_limit_counts_for_all_points_and_the_job_is_requeued_once(monkeypatch):
    Path("scontrol").write_text('#!/bin/sh\necho "$*" >> calls\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd(), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "42")

    def with_an_hour_after_each_point():
        clock, wait = time.monotonic, os.waitpid

        def wait_and_let_time_pass(*arguments):
            ended, hours = wait(*arguments), len(list(Path().glob("grid/*")))
            time.monotonic = lambda: clock() + 3600 * hours
            return ended

        os.waitpid = wait_and_let_time_pass
        command(*LINE, "-m", "seed=0,1,2", "time_limit=90min", "requeue=true")

    outcome = call(with_an_hour_after_each_point)

    assert outcome.status == 142, outcome.err
    assert folders() == ["seed=0", "seed=1"]
    assert Path("calls").read_text() == "requeue 42\n"


@pytest.mark.slow
def test_two_processes_train_each_point_together_and_outlast_a_failure():
    outcomes = together(2, command, *LINE, "-m", "optimizer.lr=1e30,0.1")
    onward(*LINE, "optimizer.lr=0.1", "slices=2", "dir=twin").ok()

    assert outcomes.statuses == [1, 1]
    assert outcomes.err.count("1 of 2 points failed") == outcomes.err.count("Point 2 of 2") == 1
    assert_same_run("grid/optimizer.lr=0.1", "twin")


@pytest.mark.slow
def test_a_grid_in_a_bucket_keeps_its_finished_points(monkeypatch):
    place = buckets.new_place(monkeypatch)
    onward(*LINE, "-m", "seed=0", f"dir={place}").ok()

    assert "default has finished" in onward(*LINE, "-m", "seed=1,0", f"dir={place}").ok().err
    assert [run["settings"] for run in status(place)] == [{"seed": 0}, {"seed": 1}]


@pytest.mark.slow
def test_values_stay_whole_in_the_settings_and_harmless_in_names():
    notes = ["../../a, b.json", "\x1b[2J$(it's)" + "é" * 300]
    onward(*LINE, "-m", f"task.note='{notes[0]}',\"\\e{notes[1][1:]}\"", "optimizer.betas=[0.8,0.9]").ok()

    assert all(re.fullmatch(r"task\.note=[\w.]*-?[0-9a-f]{8}", name, re.ASCII) for name in folders())
    assert {run["settings"]["task.note"] for run in status("grid")} == set(notes)
    assert "\x1b" not in cli("status", "grid")


@pytest.mark.slow
def test_changed_data_or_settings_are_refused_before_a_new_point_trains():
    Path("rows").write_text("12")
    onward(*LINE, "-m", "task.rows=rows", "seed=range(1)").ok()
    Path("rows").write_text("16")

    refusal = onward(*LINE, "-m", "task.rows=rows", "seed=1,0", "batch_size=2").refused()

    assert re.search(r"(?s)seed=0 cannot resume.*\n  batch_size .*\n  data ", refusal)
    assert folders() == ["seed=0"]
    assert saved("grid/seed=0")[-1] == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-m batch_size=2,0", "The point is batch_size=0."),
        ("-m task.rows=null,typo.txt", "There is no file typo.txt."),
        ("-m schedule.name=plateau,cosine schedule.patience=3", "schedule.patience has no effect"),
        ("-m optimizer.lr=0.1,0.10", "are the same"),
        ("-m dir=a,b", "Give one dir"),
        ("-m dir=line.py seed=0,1", "is a run or a file"),
        (f"-m task.note=a,hf_{'A1' * 15}", "holds a secret"),
        ("seed=0,1", "add --multirun"),
    ],
)
def test_a_mistake_in_any_point_is_refused_before_one_trains(arguments, message):
    refusal = onward(*LINE, *arguments.split()).refused()

    assert message in refusal
    assert "hf_" not in refusal
    assert not Path("grid").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("seed=range(1e15)", "1,000,000,000,000,000 points"),
        ("seed=range(100) optimizer.lr=range(0.1,1,0.01)", "9,000 points"),
        ("seed=range(3,1)", "has no values"),
        ("seed=range(a)", "is no range"),
        ("seed=0,", "has an empty value"),
    ],
)
def test_a_sweep_that_is_huge_or_malformed_is_refused_at_once(arguments, message):
    with pytest.raises(OnwardError, match=message):
        cli("train", "no-such-config.yaml", "-m", *arguments.split())
