"""Checks the place where runs will be stored: that all see it, that it admits one writer, and its speed."""

import time
from contextlib import ExitStack

import numpy as np

from onward.errors import OnwardError
from onward.storage.folder import Folder, open_folder
from onward.storage.lock import Lock
from onward.tools.doctor import second_writer
from onward.tools.doctor.children import last_lines, run_module
from onward.tools.doctor.findings import Finding, Findings, Machine

# The second is large enough to be written past the page cache, as a checkpoint's files are.
_MEBIBYTES, _ENOUGH_SECONDS = (4, 64), 1.0
_MARK = "mark"


def check_access(machine: Machine) -> Finding:
    """Tell whether process 0 can write, and every other can then read and write. Most checks need that."""
    group, check, fault = machine.group, "folder: access", ""
    try:
        folder = group.on_each(check, lambda: open_folder(machine.scratch))
    except OnwardError as error:
        return Finding(check, "FAILED", "the address cannot be opened", str(error))
    for is_turn in (group.is_rank_zero, not group.is_rank_zero):
        try:
            if is_turn and not group.is_rank_zero and folder.size(f"{_MARK}-0") is None:
                fault = "cannot see a file that process 0 has written"
            elif is_turn:
                folder.write(f"{_MARK}-{group.rank}", [b"onward doctor"])
        except OSError as error:
            fault = str(error)
        group.share(check, None)
    shared = f", and shared by all {group.size} processes" if group.size > 1 else ""
    cure = "Give a folder that you can write to. On several hosts, all must share it, or use a bucket."
    return machine.on_all(
        Finding(check, "FAILED", fault, cure) if fault else Finding(check, "ok", f"writable{shared}")
    )


def check_folder(machine: Machine) -> Findings:
    yield _check_lock(machine)
    yield machine.group.on_rank_zero("the speed", lambda: _check_speed(open_folder(machine.scratch)))


def _check_lock(machine: Machine) -> Finding:
    """The second writer is started by the last process, which is on another host if there are several."""
    group, check, location = machine.group, "folder: one writer", f"{machine.scratch}/locked"
    last = group.size - 1

    def contend() -> str:
        return run_module(second_writer.__name__, location).stdout if group.rank == last else ""

    with ExitStack() as held:

        def hold() -> None:
            held.callback(Lock(open_folder(location), lambda _: None).release)

        group.on_rank_zero(check, hold)
        said = group.broadcast(group.on_each(check, contend), last)
    if second_writer.REFUSED in said.splitlines():
        return Finding(check, "ok", "a second writer was refused")
    if second_writer.ADMITTED in said.splitlines():
        cure = (
            "This file system grants a lock that another process holds. Mount it with working locks "
            "(for Lustre, -o flock), or keep runs elsewhere. Until then, never start two jobs on one run."
        )
        return Finding(check, "FAILED", "a second writer was admitted", cure)
    return Finding(check, "FAILED", "the second writer ended with an error", last_lines(said))


def _check_speed(folder: Folder) -> Finding:
    check = "folder: speed"
    for mebibytes in _MEBIBYTES:
        data = np.random.default_rng(0).bytes(mebibytes * 2**20)
        began = time.perf_counter()
        try:
            folder.write("large", [data])
            written = time.perf_counter()
            is_same = folder.read("large") == data
        except OSError as error:
            return Finding(check, "FAILED", str(error), "Make room in the folder, or give another.")
        read = time.perf_counter()
        if not is_same:
            cure = "This store changes files, and would damage checkpoints. Keep runs elsewhere."
            return Finding(check, "FAILED", "a file came back with other bytes", cure)
        if read - began > _ENOUGH_SECONDS:
            break
    writing, reading = (len(data) / 1e6 / seconds for seconds in (written - began, read - written))
    return Finding(check, "ok", f"writes {writing:,.0f} MB/s, reads {reading:,.0f} MB/s ({mebibytes} MiB)")
