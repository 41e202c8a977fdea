"""Checks that a save holds the state of its own step, though the device computes on while it is made."""

import statistics

import torch
from torch import Tensor, nn

from onward.checkpoint.reading import Checkpoint
from onward.checkpoint.tensor_files import read_tensor
from onward.metrics.jsonl import EVENTS, read_rows
from onward.run.run import Run
from onward.storage.folder import open_folder
from onward.tools.doctor.findings import Finding, Findings, Machine

_CHECK = "saves during compute"
_STEPS, _TENSORS, _NUMBERS = 4, 8, 2**19
_CURE = (
    "A checkpoint can hold numbers of another step, so do not rely on runs from this machine. Try again with "
    "CUDA_LAUNCH_BLOCKING=1 or another release of torch, and report this table to Onward's maintainers."
)


def check_saves(machine: Machine) -> Findings:
    """Every step adds 1 to the state as its first work and again as its last, and never waits for the device.

    A copy that ends too late thus sees too much, and one that begins too early sees too little.
    """
    location, device = f"{machine.scratch}/saves", machine.device
    counters = nn.ParameterList(torch.zeros(_NUMBERS, device=device) for _ in range(_TENSORS))
    # A GPU needs more work than the host can queue in the same time, or it would never lag.
    side = 256 if device.type == "cpu" else 2048
    matrix = torch.eye(side, device=device)
    with Run(location, seed=0, save_every=1, keep=_STEPS + 1, counters=counters) as run, torch.no_grad():
        for _ in run.batches(steps=_STEPS):
            _add_one(counters)
            for _ in range(8):
                torch.mm(matrix, matrix)
            _add_one(counters)
    yield machine.group.on_rank_zero(_CHECK, lambda: _inspect(location))


def _add_one(counters: nn.ParameterList) -> None:
    for counter in reversed(list(counters)):  # the one that is copied last comes first
        counter.add_(1)


def _inspect(location: str) -> Finding:
    folder = open_folder(location)
    for step in range(1, _STEPS + 1):
        with Checkpoint(folder, step) as checkpoint:
            names = checkpoint.manifest.objects["counters"].tensors
            stored: Tensor = torch.cat([read_tensor(checkpoint, "counters", name) for name in names])
        if wrong := int((stored != 2 * step).sum()):
            return Finding(_CHECK, "FAILED", f"{wrong:,} numbers are wrong in the save of step {step}", _CURE)
    folder.fetch_logs()
    saves = [event for event in read_rows(folder.local / EVENTS) if event["event"] == "save"]
    write = statistics.median(event["write_seconds"] for event in saves)
    size = f"{stored.nbytes / 1e6:.0f} MB"
    return Finding(_CHECK, "ok", f"{_STEPS} saves of {size} hold their own step; {write:.2f} s to write one")
