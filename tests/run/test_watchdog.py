"""Hangs are reported, and under a scheduler ended. Work that only takes long is left alone."""

import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

import onward
import toy
from commands import status
from processes import Process, call, rank, together
from runs import assert_same_run, events, saved, starts
from trainer.toy import Toy, train

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """A process is frozen after half a second of silence, and a main thread after three of stillness."""
    monkeypatch.setenv("ONWARD_HANG_SECONDS", "0.5")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "unused")


def block_in_step_5(run, _):
    if run.step == 4:
        threading.Event().wait()


def test_a_main_thread_that_never_moves_is_ended_and_given_longer_the_next_time():
    for _ in range(2):
        outcome = call(toy.train, "run", in_step=block_in_step_5)
        assert outcome.status == 1
    waits = re.findall(r"no step has ended for (\d+) s, at step 4: process 0 .* is training", outcome.err)

    assert int(waits[-1]) >= 6
    assert "block_in_step_5" in Path("run/stacks/process-0.txt").read_text()
    assert [event["step"] for event in events("run", "hang")] == [4, 4]
    assert (status("run")["state"], status("run")["reason"][:7]) == ("failed", "it hung")
    assert status("run")["seconds"]["redone"] > 9


def test_a_main_thread_that_waits_for_a_busy_one_is_left_alone():
    def work():
        until = time.monotonic() + 4
        while time.monotonic() < until:
            sum(range(100_000))
            time.sleep(0.002)

    def wait_in_step_5(run, _):
        if run.step == 4:
            with ThreadPoolExecutor() as pool:
                pool.submit(work).result()

    call(toy.train, "run", in_step=wait_in_step_5).ok()


def test_with_nobody_to_restart_it_a_hang_is_only_reported(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    process = Process(toy.train, "run", in_step=block_in_step_5)
    process.wait_until(lambda: max(map(int, re.findall(r"ended for (\d+) s", process.err)), default=0) >= 4)

    assert not events("run", "hang")


def test_a_loader_worker_that_hangs_is_named_and_no_step_is_lost():
    class Stuck:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            if onward.now().step == 7:
                time.sleep(600)
            return toy.rows(40)[index]

    outcome = call(toy.train, "run", data=Stuck(), workers=2)

    assert outcome.status == 1
    assert "is waiting for its loader worker 1 (pid" in outcome.err
    assert "in __getitem__" in outcome.err
    assert saved("run")[-1] == 7


@dataclass
class Thorough(Toy):
    def metrics(self, outputs):
        """Longer than it takes to end a hang, with one process working and the other waiting for it."""
        until = time.monotonic() + 14 * (onward.now().step == 7 and rank() == 0)
        while time.monotonic() < until:
            time.sleep(0.02)
        return super().metrics(outputs)


def test_a_long_validation_is_left_alone(monkeypatch):
    monkeypatch.setenv("ONWARD_HANG_SECONDS", "2")

    together(2, train, "run", task=Thorough(), slices=2, epochs=2).ok()
    assert not events("run", "hang")


FREEZES = """
import os, signal, onward
from trainer.toy import _planned, train

if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "1":
    _planned["step", 11] = lambda: os.kill(os.getpid(), signal.SIGSTOP)
train("run", slices=2)
"""


def test_a_job_with_a_frozen_process_finishes_by_itself_under_torchrun(monkeypatch):
    monkeypatch.setenv("ONWARD_HANG_SECONDS", "4")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    monkeypatch.setenv("PYTHONPATH", str(Path(toy.__file__).parent), prepend=os.pathsep)
    Path("train.py").write_text(FREEZES)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    call(train, "twin", slices=2).ok()

    job = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "--max-restarts=1", "train.py"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )

    assert job.returncode == 0, job.stderr
    assert re.search(r"process 1 \(pid \d+ on .*\) has not answered", job.stderr)
    assert starts("run") == [0, 10]
    assert_same_run("run", "twin")
