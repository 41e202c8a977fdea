"""Chooses the device and the precision, and moves batches to the device."""

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from onward.errors import OnwardError

AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def choose_device(name: str, is_deterministic: bool, processes: int) -> torch.device:
    found = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto" and processes > 1 and found and found.type == "mps":  # which Gloo cannot read from
        return torch.device("cpu")
    device = torch.device(name) if name != "auto" else found or torch.device("cpu")
    if device.type == "cpu":
        return device
    if not found or found.type != device.type or (device.index or 0) >= torch.accelerator.device_count():
        raise OnwardError(f"device is {name}, but torch finds no such device here. Set device=auto.")
    if processes > 1:
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.accelerator.device_count()
        if device.type != "cuda" or device.index is not None or index >= count:
            raise OnwardError(
                f"Each process needs a CUDA GPU of its own, and this host has {count} of type {device.type}. "
                "Start no more processes than that with device=auto, or set device=cpu."
            )
        device = torch.device("cuda", index)
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.set_device(device.index or 0)
        torch.use_deterministic_algorithms(is_deterministic)  # with warn_only, attention would not be
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = not is_deterministic
    return device


def fastest_precision(device: torch.device) -> str:
    """Choose bf16 if the device has instructions for it. Emulated, it is far slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "bf16" if device.type == "cpu" and has_instructions else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return (
        torch.autocast(device.type, AUTOCAST_TYPES[precision])
        if precision in AUTOCAST_TYPES
        else nullcontext()
    )


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch to the device. On CUDA a side stream copies it while the last batch is computed."""
    if device.type == "cpu":
        return batch
    if device.type == "mps":
        return _mapped(batch, lambda part: _in_single_precision(part).to(device))
    if device.type != "cuda":
        return _mapped(batch, lambda part: part.to(device))
    main, side = torch.cuda.current_stream(device), _side_stream(device)

    def send(part: Any) -> Any:
        if not isinstance(part, Tensor) or not part.is_cpu or part.layout is not torch.strided:
            return part.to(device)
        with torch.cuda.stream(side):
            sent = part.contiguous().pin_memory().to(device, non_blocking=True)
        sent.record_stream(main)
        return sent

    moved = _mapped(batch, send)
    main.wait_stream(side)
    return moved


def _in_single_precision(part: Any) -> Any:
    """Narrow float64, which MPS lacks and which Python's and NumPy's numbers are collated to."""
    return part.to(_SINGLE[part.dtype]) if isinstance(part, Tensor) and part.dtype in _SINGLE else part


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _mapped(batch: Any, move: Callable[[Any], Any]) -> Any:
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: _mapped(value, move) for key, value in batch.items()})
        return moved
    if hasattr(batch, "to"):
        return move(batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        clone = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(clone, field.name, _mapped(getattr(batch, field.name), move))
        return clone
    if isinstance(batch, list | tuple):
        items = [_mapped(item, move) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    return batch
