"""Each check of `onward doctor` passes on this machine, and fails when a fault is planted."""

import fcntl
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from typer.testing import CliRunner

from onward import now
from onward.cli import app
from processes import call, command, onward, rank, together

pytestmark = pytest.mark.slow


def rows(out):
    return {
        m[1]: (m[2], m[3]) for m in re.finditer(r"^(\S.*?) +(ok|FAILED|skipped) +(.*)$", out, re.MULTILINE)
    }


def failed(out):
    return {check: detail for check, (result, detail) in rows(out).items() if result == "FAILED"}


def doctor(*arguments, plant=lambda: None):
    plant()
    command("doctor", "--precision", "fp32", *arguments)


def drift(owner, name, when=lambda: True):
    """Make a function's result differ a little from call to call, and from process to process."""
    original = getattr(owner, name)

    def drifting(*args, **kwargs):
        result, factor = original(*args, **kwargs), 1 + when() * int.from_bytes(os.urandom(2)) / 2**26
        return (result[0] * factor, *result[1:]) if isinstance(result, tuple) else result * factor

    setattr(owner, name, drifting)


def test_a_sound_machine_passes_and_nothing_is_left():
    out = call(doctor, "--only", "folder", "--only", "saves", "--only", "processes").ok().out

    assert {check: result for check, (result, _) in rows(out).items()} == {
        "folder: access": "ok",
        "folder: one writer": "ok",
        "folder: speed": "ok",
        "saves during compute": "ok",
        "sum and restore": "skipped",
        "GPU kernels, streams, NCCL": "skipped",
    }
    assert "torchrun" in rows(out)["sum and restore"][1]
    assert not list(Path().iterdir())


def test_kernels_that_do_not_repeat_or_overflow_are_named():
    def plant():
        drift(nn.LSTM, "forward")
        nn.functional.scaled_dot_product_attention = lambda q, k, v, **_: (q + k + v) / 0

    done = call(doctor, "--only", "kernels", plant=plant)

    assert done.status == 1
    assert failed(done.out) == {
        "kernels: attention, fp32": "the results are not finite",
        "kernels: LSTM, fp32": "6 equal passes gave 6 different results",
    }
    assert "as long as the fastest kernels" in rows(done.out)["kernels: convolutions, fp32"][1]
    assert "Train in a precision that passed" in done.out


def test_a_store_that_grants_every_lock_changes_files_and_gets_late_copies_fails():
    def plant():
        fcntl.flock = lambda *_: None
        replace, copy = os.replace, torch.Tensor.copy_

        def changing(source, target):
            if Path(target).name == "large":
                os.truncate(source, 1000)
            replace(source, target)

        os.replace = changing
        torch.Tensor.copy_ = lambda self, source, **_: copy(self, source + 1)  # after the next step has begun

    done = call(doctor, "--only", "folder", "--only", "saves", plant=plant)

    assert done.status == 1
    assert failed(done.out) == {
        "folder: one writer": "a second writer was admitted",
        "folder: speed": "a file came back with other bytes",
        "saves during compute": "4,194,304 numbers are wrong in the save of step 1",
    }


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_kill_and_resume_is_compared_with_an_undisturbed_run(monkeypatch, is_faulty):
    def start(arguments):
        if is_faulty and "task.kill_at=8" not in arguments and Path(arguments[-1][4:]).exists():
            drift(nn.LSTM, "forward", lambda: now().step >= 10)  # in the resumed run, past its witness
        sys.argv = arguments[2:]
        runpy.run_module(arguments[2], run_name="__main__")

    def forked(arguments, **_):
        """Each start is a real process, without the seconds that a new interpreter takes."""
        done = call(start, arguments)
        return subprocess.CompletedProcess(arguments, done.status, done.out + done.err)

    monkeypatch.setattr(subprocess, "run", forked)
    done = CliRunner().invoke(app, ["doctor", "--only", "resumes", "--precision", "fp32"])

    result, detail = rows(done.output)["kill and resume: fp32"]
    assert (done.exit_code, result) == ((1, "FAILED") if is_faulty else (0, "ok"))
    assert re.search("has other bytes" if is_faulty else "resumed from [36], equal at 12", detail)


@pytest.mark.parametrize("faulty", [None, "sum", "restore"])
def test_bytes_that_change_between_the_processes_are_found(faulty):
    def plant():
        name = {"sum": "all_to_all_single", "restore": "broadcast"}[faulty]
        original = getattr(dist, name)

        def corrupting(received, *args, **kwargs):
            work = original(received, *args, **kwargs)
            if rank() == 1 and received.numel() > 2**16 and (faulty == "sum" or work is None):
                work and work.wait()
                received.view(-1)[2] ^= 1
            return work

        setattr(dist, name, corrupting)

    done = together(2, doctor, "--only", "processes", **({"plant": plant} if faulty else {}))

    assert done.statuses == [int(bool(faulty))] * 2
    assert {"sum over Gloo", "restore over Gloo"} <= rows(done[0].out).keys()
    assert (f"{faulty} over Gloo" in failed(done[0].out)) if faulty else not failed(done[0].out)
    assert done[1].out == ""


def test_a_folder_that_one_process_cannot_see_fails_and_its_checks_are_skipped():
    def plant():
        if rank():
            is_file = Path.is_file
            Path.is_file = lambda path: "onward-doctor" not in str(path) and is_file(path)

    done = together(2, doctor, "--only", "saves", plant=plant)

    assert done.statuses == [1, 1]
    assert failed(done[0].out) == {
        "folder: access": "process 1: cannot see a file that process 0 has written"
    }
    assert rows(done[0].out)["saves"] == ("skipped", "it needs the folder")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--only kernel", "Did you mean kernels?"), ("--device gpu", "Give auto"), ("--device cuda", "no such")],
)
def test_bad_options_are_refused(arguments, message):
    assert message in onward("doctor", *arguments.split()).refused()
