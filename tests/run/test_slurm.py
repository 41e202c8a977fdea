"""A job's variables, and a stand-in for scontrol that notes each call and what was saved by then."""

import os
import signal
import time
from pathlib import Path

import pytest

import internals
import onward
import toy
from processes import call, command, rank, together
from runs import assert_same_run, events, saved, starts

SCONTROL = """#!/bin/sh
echo "$* from ${RANK:-0} after $(dirname "$(ls run/checkpoints/*/manifest.json | tail -n 1)")" >> calls
"""
HOUR = 3600


@pytest.fixture(autouse=True)
def scontrol(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    path = tmp_path / "scontrol"
    path.write_text(SCONTROL)
    path.chmod(0o755)
    return path


def calls():
    return Path("calls").read_text().splitlines() if Path("calls").exists() else []


def requeued(step, job="42"):
    return [f"requeue {job} from 0 after run/checkpoints/step-{step:08d}"]


def train(folder="run", signals=(), who=0, job_hours=None, **options):
    """Each step takes an hour by the time limit's clock. The signals come in step 7."""
    if job_hours:
        os.environ["SLURM_JOB_END_TIME"] = str(int(time.time() + job_hours * HOUR))
    objects = toy.parts()
    with onward.Run(folder, **{"requeue": True} | options, **objects) as run:
        first = run.step
        internals.put_the_clock_ahead(run, lambda: (run.step - first) * HOUR)
        for step in run.steps(toy.rows(), 4, slices=4, steps=12):
            for batch in step:
                loss = objects["model"](batch).square().mean()
                loss.backward()
                run.log(loss=loss)
            objects["optimizer"].step()
            objects["optimizer"].zero_grad()
            for number in signals if (run.step + 1, rank()) == (7, who) else ():
                signal.raise_signal(number)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3])
def test_a_job_stops_before_its_end_and_requeues_itself_until_it_has_finished(count):
    call(train, "whole").ok()

    for _ in range(2):
        assert together(count, train, job_hours=5.5).statuses == [128 + signal.SIGALRM] * count
    together(count, train, job_hours=5.5).ok()

    assert calls() == requeued(5) + requeued(10)
    assert starts("run") == [0, 5, 10]
    assert_same_run("run", "whole")


@pytest.mark.parametrize(("job_hours", "time_limit"), [(3.5, "8h"), (8, "3h30m"), (-1, "3h30m")])
def test_the_earlier_limit_counts_unless_it_has_passed(job_hours, time_limit):
    assert "for the time limit" in call(train, job_hours=job_hours, time_limit=time_limit).err
    assert calls() == requeued(3)


@pytest.mark.parametrize("end", ["", "0", "soon", "-5"])
def test_an_end_that_makes_no_sense_is_no_limit(monkeypatch, end):
    monkeypatch.setenv("SLURM_JOB_END_TIME", end)

    train()

    assert saved("run")[-1] == 12


@pytest.mark.parametrize(("count", "who"), [(1, 0), (3, 2)])
def test_the_warning_signal_requeues_once_after_the_save(count, who):
    outcomes = together(count, train, signals=[signal.SIGUSR1], who=who)

    assert outcomes.statuses == [128 + signal.SIGUSR1] * count
    assert outcomes.err.count("Asking SLURM to requeue job 42.") == 1
    assert calls() == requeued(7)


@pytest.mark.parametrize(
    ("signals", "requeue"),
    [
        ([signal.SIGTERM], True),
        ([signal.SIGINT], True),
        ([signal.SIGTERM, signal.SIGUSR1], True),
        ([signal.SIGUSR1, signal.SIGTERM], True),
        ([signal.SIGUSR1], False),
    ],
    ids=["cancelled", "interrupted", "cancelled, then warned", "warned, then cancelled", "not asked for"],
)
def test_other_stops_save_and_do_not_requeue(signals, requeue):
    together(2, train, signals=signals, requeue=requeue)

    assert saved("run")[-1] == 7
    assert calls() == []


@pytest.mark.slow
def test_a_start_that_took_no_step_does_not_requeue():
    for _ in range(2):
        assert together(2, train, time_limit="1s").statuses == [128 + signal.SIGALRM] * 2

    assert [event["step"] for event in events("run", "stop")] == [0, 0]
    assert calls() == []


def test_a_warning_before_the_loop_ends_the_process_and_loses_nothing():
    def warned_early():
        with onward.Run("run", requeue=True, **toy.parts()):
            signal.raise_signal(signal.SIGUSR1)

    call(train, "whole").ok()
    call(train, signals=[signal.SIGTERM])

    assert call(warned_early).status == -signal.SIGUSR1
    assert calls() == []
    call(train).ok()
    assert starts("run") == [0, 7]
    assert_same_run("run", "whole")


def test_the_sigterm_that_a_requeue_brings_cuts_nothing_short(scontrol):
    def tidy():
        try:
            train(signals=[signal.SIGUSR1])
        finally:
            Path("tidied").touch()

    scontrol.write_text(SCONTROL + "kill -TERM $PPID $$\n")

    stopped = call(tidy)

    assert stopped.status == 128 + signal.SIGUSR1
    assert "not requeued" not in stopped.err
    assert Path("tidied").exists()
    assert calls() == requeued(7)


def test_a_task_of_an_array_requeues_only_itself(monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "42")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")

    call(train, signals=[signal.SIGUSR1])

    assert calls() == requeued(7, "42_0")


@pytest.mark.parametrize("fault", ["refuses", "is missing"])
def test_a_requeue_that_fails_says_what_to_do(scontrol, monkeypatch, fault):
    monkeypatch.setenv("PATH", str(scontrol.parent))
    scontrol.write_text("#!/bin/sh\nexit 1\n") if fault == "refuses" else scontrol.unlink()

    outcomes = together(2, train, signals=[signal.SIGUSR1])

    assert outcomes.statuses == [128 + signal.SIGUSR1] * 2
    assert outcomes.err.count("The run is saved: submit the same script again.") == 1
    assert saved("run")[-1] == 7


def test_outside_a_job_nothing_is_requeued(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID")

    assert call(train, signals=[signal.SIGUSR1]).status == 128 + signal.SIGUSR1
    assert calls() == []


@pytest.mark.slow
def test_the_trainer_requeues_by_its_setting():
    def warned():
        log = onward.Run.log

        def log_and_warn(run, *args, **values):
            log(run, *args, **values)
            if run.step + 1 == 3:
                signal.raise_signal(signal.SIGUSR1)

        onward.Run.log = log_and_warn
        command("train", "digits", "dir=run", "steps=9", "requeue=true")

    assert together(2, warned).statuses == [128 + signal.SIGUSR1] * 2
    assert calls() == requeued(3)
