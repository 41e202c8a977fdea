"""Kills `onward train`, gives the command again, and compares the run with an undisturbed one."""

import signal
from functools import partial

from onward.metrics.jsonl import EVENTS, read_rows
from onward.storage.folder import open_folder
from onward.tools.diff import compare_runs
from onward.tools.doctor.children import last_lines, run_module
from onward.tools.doctor.findings import Finding, Findings, Machine

# A save waits for the one before it, so by the kill at least the checkpoint of step 3 is whole.
_STEPS, _SAVE_EVERY, _KILL_AT = 12, 3, 8
_CURE = (
    "Runs in this precision will not resume bit for bit here. If a check of the kernels has failed too, mend "
    "that first. Otherwise train in a precision that passed, and report this table to Onward's maintainers."
)


def check_resumes(machine: Machine) -> Findings:
    """Process 0 does this alone, in new processes."""
    for precision in machine.precisions:
        yield machine.group.on_rank_zero("the kills", partial(_kill_and_resume, machine, precision))


def _kill_and_resume(machine: Machine, precision: str) -> Finding:
    check = f"kill and resume: {precision}"
    whole, killed = (f"{machine.scratch}/{precision}-{name}" for name in ("whole", "killed"))
    command = ["onward", "train", "onward.tools.doctor.task:Tokens", f"device={machine.device}"]
    command += [f"precision={precision}", f"steps={_STEPS}", f"checkpoint.every={_SAVE_EVERY}"]
    for name, settings, status in (
        ("undisturbed run", [f"dir={whole}"], 0),
        ("run to be killed", [f"dir={killed}", f"task.kill_at={_KILL_AT}"], -signal.SIGKILL),
        ("resumed run", [f"dir={killed}"], 0),
    ):
        if (done := run_module(*command, *settings)).returncode != status:
            detail = f"the {name} ended with status {done.returncode}"
            return Finding(check, "FAILED", detail, f"{last_lines(done.stdout)}\n\n{_CURE}")

    (folder := open_folder(killed)).fetch_logs()
    events = list(read_rows(folder.local / EVENTS))
    resumed_at = [event["step"] for event in events if event["event"] == "start"][-1]
    if not resumed_at:
        cure = "Checkpoints did not outlast their process. Keep runs on a store that holds what was synced."
        return Finding(check, "FAILED", "the run started over", cure)
    if not (comparison := compare_runs(whole, killed)).is_same:
        return Finding(check, "FAILED", "the resumed run has other bytes", f"{comparison}\n\n{_CURE}")
    if reasons := [event["reason"] for event in events if event["event"] == "inexact"]:
        return Finding(check, "FAILED", f"the run is marked as not exact: {reasons[0]}", _CURE)
    return Finding(check, "ok", f"killed at step {_KILL_AT}, resumed from {resumed_at}, equal at {_STEPS}")
