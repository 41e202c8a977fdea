"""Checks what passes between the processes: the ordered sum of gradients, and a checkpoint in a restore."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from onward.checkpoint.tensor_files import describe
from onward.run.run import Run
from onward.tools.doctor.findings import Finding, Findings, Machine

# More than one bucket on a GPU, and a length that no number of processes divides.
_LENGTHS = (2**22, 2**16 + 1, 1)
_CURE = (
    "The processes do not receive the bytes that were sent, or their devices add differently. Test the links "
    "(for NCCL, with nccl-tests and NCCL_DEBUG=WARN), and try NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 to "
    "find the one at fault."
)


def check_processes(machine: Machine) -> Findings:
    group, device = machine.group, machine.device
    if group.size == 1:
        how = "torchrun --standalone --nproc-per-node 2 -m onward doctor"
        yield Finding("sum and restore", "skipped", f"there is one process. Run: {how}")
        return
    backend = "NCCL" if device.type == "cuda" and "nccl" in str(dist.get_backend()) else "Gloo"
    location = f"{machine.scratch}/processes"
    slices = 2 << (group.size - 1).bit_length()  # a power of two, so that the mean is an exact scaling

    model = _zeros(device)
    with Run(location, seed=0, model=model) as run:
        for step in run.steps(torch.arange(slices), slices, slices=slices, steps=1, shuffle=False):
            for index in step:
                pairs = zip(model, _gradient(int(index), device).split(_LENGTHS), strict=True)
                torch.stack([(weights * gradient).sum() for weights, gradient in pairs]).sum().backward()
            with torch.no_grad():
                for weights in model:
                    weights.copy_(weights.grad)
            model.zero_grad()
    summed = _checksum(model)
    is_right = summed == describe(_tree_sum(0, slices, device) / slices).checksum
    check = f"sum over {backend}"
    yield machine.on_all(
        Finding(check, "ok", f"{slices} slices on {group.size} processes give the bytes of one process")
        if is_right
        else Finding(check, "FAILED", "the gradient differs from that of one process", _CURE)
    )

    model = _zeros(device)
    Run(location, seed=0, model=model).close()
    check = f"restore over {backend}"
    yield machine.on_all(
        Finding(check, "ok", "every process got the weights that it had saved")
        if _checksum(model) == summed
        else Finding(check, "FAILED", "the weights differ from those that were saved", _CURE)
    )


def _zeros(device: torch.device) -> nn.ParameterList:
    return nn.ParameterList(torch.zeros(length, device=device) for length in _LENGTHS)


def _checksum(model: nn.ParameterList) -> str:
    return describe(torch.cat([weights.detach() for weights in model])).checksum


def _gradient(index: int, device: torch.device) -> Tensor:
    """Make a slice's gradient. Sums of these round, so they show the order of adding."""
    numbers = torch.arange(1, sum(_LENGTHS) + 1, dtype=torch.float32, device=device)
    return (numbers + index) / (numbers.flip(0) + 3 * index)


def _tree_sum(first: int, count: int, device: torch.device) -> Tensor:
    if count == 1:
        return _gradient(first, device)
    return _tree_sum(first, count // 2, device) + _tree_sum(first + count // 2, count // 2, device)
