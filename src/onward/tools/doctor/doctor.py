"""Runs the checks, prints each row as it is known, and ends with the cure for each failure."""

import io
import textwrap
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, suppress
from typing import NamedTuple

import torch

from onward.distributed.group import PeerLost
from onward.distributed.launch import join
from onward.errors import OnwardError, suggestion
from onward.run.environment import describe_environment
from onward.storage.folder import open_folder, resolved
from onward.tools.doctor.findings import Finding, Findings, Machine
from onward.tools.doctor.folders import check_access, check_folder
from onward.tools.doctor.kernels import check_kernels
from onward.tools.doctor.processes import check_processes
from onward.tools.doctor.resumes import check_resumes
from onward.tools.doctor.saves import check_saves
from onward.trainer.devices import choose_device, fastest_precision

Report = Callable[[str], None]
_PRECISIONS = ("fp32", "bf16", "fp16")
_ROW = "{:<28} {:<8} {}"


class _Check(NamedTuple):
    """Some rows of the table, and what they need."""

    run: Callable[[Machine], Findings]
    needs_folder: bool = True
    is_for_each_precision: bool = False


_CHECKS = {
    "folder": _Check(check_folder),
    "kernels": _Check(check_kernels, needs_folder=False, is_for_each_precision=True),
    "saves": _Check(check_saves),
    "processes": _Check(check_processes),
    "resumes": _Check(check_resumes, is_for_each_precision=True),
}


def doctor(
    location: str, device_name: str, only: Sequence[str], precisions: Sequence[str], report: Report
) -> bool:
    """Tell whether no check has failed. Under torchrun all processes call this, and process 0 reports."""
    began, group = time.monotonic(), join()
    _require_known("--only", only, list(_CHECKS))
    _require_known("--precision", precisions, _PRECISIONS)
    device = group.on_each("the device", lambda: _device(device_name, group.size))
    emulated = [] if precisions else group.broadcast(_emulated(device), 0)
    chosen = [each for each in precisions or _PRECISIONS if each not in emulated]
    parent = group.broadcast(resolved(location), 0)
    name = group.broadcast(f"onward-doctor-{uuid.uuid4().hex[:8]}", 0)
    machine = Machine(group, device, list(dict.fromkeys(chosen)), f"{parent}/{name}")
    say = report if group.is_rank_zero else lambda _: None

    say(f"{_describe(machine)}\nfolder: {parent}\n\n{_ROW.format('check', 'result', 'detail')}")
    findings = []
    try:
        for finding in _findings(machine, only or list(_CHECKS), emulated):
            findings.append(finding)
            say(_ROW.format(*finding[:3]))
    finally:
        if group.is_rank_zero:
            with suppress(OSError, OnwardError):  # which the table has shown
                open_folder(parent).remove(name)
    say(_conclusion(findings, time.monotonic() - began))
    group.share("the end", None)  # or torchrun would end process 0 as soon as another exits with a failure
    return all(finding.result != "FAILED" for finding in findings)


def _findings(machine: Machine, names: Sequence[str], emulated: list[str]) -> Findings:
    checks = {name: check for name, check in _CHECKS.items() if name in names}
    has_folder = True
    if any(check.needs_folder for check in checks.values()):
        yield (access := check_access(machine))
        has_folder = access.result == "ok"
    for name, check in checks.items():
        if check.needs_folder and not has_folder:
            yield Finding(name, "skipped", "it needs the folder")
        else:
            yield from _guarded(name, check, machine)
    if any(check.is_for_each_precision for check in checks.values()):
        for each in emulated:
            yield Finding(
                each, "skipped", f"this device would emulate it. Add --precision {each} to check it."
            )
    if machine.device.type == "cpu":
        why = "the device is the CPU" if torch.cuda.device_count() else "torch finds no CUDA GPU"
        yield Finding("GPU kernels, streams, NCCL", "skipped", why)


def _guarded(name: str, check: _Check, machine: Machine) -> Findings:
    """Turn an error into a row, and keep what the check's runs say out of the table."""
    findings = check.run(machine)
    while True:
        try:
            with redirect_stderr(io.StringIO()):
                finding = next(findings, None)
        except Exception as error:
            # Only Onward's own errors reach all processes. After any other, the rest wait in a collective.
            if machine.group.size > 1 and (isinstance(error, PeerLost) or not isinstance(error, OnwardError)):
                raise
            cure = f"{error}\nMend that, and check again with: onward doctor --only {name}"
            yield Finding(name, "FAILED", f"the check ended with {type(error).__name__}", cure)
            return
        if finding is None:
            return
        yield finding


def _require_known(option: str, given: Sequence[str], choices: Sequence[str]) -> None:
    if unknown := [word for word in given if word not in choices]:
        raise OnwardError(f"{option} is {unknown[0]!r}. {suggestion(unknown[0], choices)}")


def _device(name: str, processes: int) -> torch.device:
    """Choose it as the trainer does, with torch's fastest kernels for now."""
    try:
        torch.device("cpu" if name == "auto" else name)
    except RuntimeError:
        raise OnwardError(f"--device is {name!r}. Give auto, cpu, cuda, cuda:N or mps.") from None
    device = choose_device(name, is_deterministic=False, processes=processes)
    return torch.zeros(1, device=device).device  # which starts the device, and has its index


def _emulated(device: torch.device) -> list[str]:
    lacks = {"bf16": fastest_precision(device) != "bf16", "fp16": device.type == "cpu"}
    return [precision for precision, is_lacking in lacks.items() if is_lacking]


def _describe(machine: Machine) -> str:
    found, size = describe_environment(), machine.group.size
    libraries = ", ".join(f"{name} {found[name]}" for name in ("python", "torch", "cudnn") if found.get(name))
    device = f"{machine.device}, {found['gpu'] or found['processor']}"
    return f"{libraries}\ndevice: {device}; {size} process{'es' * (size > 1)}"


def _conclusion(findings: list[Finding], seconds: float) -> str:
    cures: dict[str, list[str]] = {}
    for finding in findings:
        if finding.result == "FAILED":
            cures.setdefault(finding.cure, []).append(finding.check)
    passed, failed, skipped = (sum(f.result == r for f in findings) for r in ("ok", "FAILED", "skipped"))
    parts = [f"\n{'; '.join(checks)}\n{textwrap.indent(cure, '  ')}\n" for cure, checks in cures.items()]
    return "".join(parts) + f"\n{passed} passed, {failed} failed and {skipped} skipped, in {seconds:.0f} s."
