"""Every file operation of a whole run, from taking the folder to clearing old checkpoints, fails in turn."""

import builtins
import errno
import io
import os
import sys
from itertools import count

import pytest

import internals
import toy
from commands import cli
from processes import call, die
from runs import assert_same_run, events, saved, starts

_AUDITED = ("os.rename", "os.remove", "os.mkdir", "os.rmdir")
_NEED_NO_ROOM = ("os.remove", "os.rmdir")


def train(folder):
    toy.train(folder, steps=2, save_every=1, keep=1, in_step=internals.settle)


def train_with_fault(folder, number, fault):
    """Below Onward's own code, so that no operation of its escapes."""
    operations, real_open, real_fsync = count(1), open, os.fsync

    def operation(name, half=lambda: None):
        now = next(operations)
        if now == number:
            print(name, max(saved(folder), default=0), flush=True)
            half()
            if fault == "kill":
                die()
        if now == number or (fault == "the disk stays full" and now > number and name not in _NEED_NO_ROOM):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def audit(event, arguments):
        is_ours = (event in _AUDITED or event == "open") and f"/{folder}" in f"/{arguments[0]}"
        if is_ours and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            operation(event)

    class Fragile(io.FileIO):
        def write(self, data):
            operation("write", lambda: io.FileIO.write(self, bytes(data)[: len(data) // 2]))
            return super().write(data)

    def fragile_open(path, mode="r", *arguments, **options):
        if mode not in ("wb", "a+b") or f"/{folder}" not in f"/{path}":
            return real_open(path, mode, *arguments, **options)
        return (io.BufferedWriter if mode == "wb" else io.BufferedRandom)(Fragile(path, mode))

    sys.addaudithook(audit)
    builtins.open = fragile_open
    os.fsync = lambda descriptor: operation("fsync") or real_fsync(descriptor)
    train(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "first", "stride"),
    [("kill", 1, 1), ("one write finds the disk full", 1, 2), ("the disk stays full", 2, 2)],
)
def test_a_fault_at_any_file_operation_loses_nothing(fault, first, stride):
    train("whole")
    tried = []
    for number in count(first, stride):
        folder = f"run{number}"
        outcome = call(train_with_fault, folder, number, fault)
        if not outcome.out:
            break
        name, newest = outcome.out.split()
        tried.append(name)
        if fault == "kill":
            outcome.killed()
        else:
            assert "Traceback" not in outcome.err, (number, name, outcome.err)
            assert "No space left" in outcome.err if outcome.status else saved(folder)[-1] == 2, (
                number,
                name,
            )

        train(folder)

        assert starts(folder)[-1] >= int(newest), (number, name)
        assert not events(folder, "damage"), (number, name)
        assert not events(folder, "inexact"), (number, name)
        cli("check", folder)
        assert_same_run(folder, "whole")
    assert len(tried) > 100 / stride
    assert set(tried) >= {"open", "write", "fsync", *(_AUDITED if stride == 1 else ())}
