"""Finds NaN and infinities in a snapshot, and tells those that are by design from those that are a fault.

A mask of -inf is by design, and so is what has been non-finite from the start, such as an observer's first
`min = inf`. A fault poisons the run if training cannot go on from it: see `Finding.is_poison`.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onward.checkpoint.manifest import FOUND, STATE, Manifest
from onward.checkpoint.staging import Snapshot
from onward.checkpoint.tensor_files import raw_bytes
from onward.checkpoint.tracked import Captured

# For each floating type: the integer type of its size, and its exponent's bits. All ones is NaN or infinity.
_EXPONENTS: dict[torch.dtype, tuple[Any, int]] = {
    torch.float16: (np.uint16, 0x7C00),
    torch.bfloat16: (np.uint16, 0x7F80),
    torch.float32: (np.uint32, 0x7F80_0000),
    torch.complex64: (np.uint32, 0x7F80_0000),
    torch.float64: (np.uint64, 0x7FF0_0000_0000_0000),
}
_CHUNK = 2**18


Worst = Literal["nan", "inf", "-inf"]


class Finding(NamedTuple):
    """A value that is not finite, and where it is."""

    owner: str
    name: str
    worst: Worst
    is_tensor: bool
    is_trained: bool
    """A weight, a normalization layer's statistic, or an optimizer's state."""

    @property
    def key(self) -> str:
        """The same for an object and for the copy of it that `run.keep` made."""
        return f"{tracked_name(self.owner)}/{self.name}/{self.worst}"

    @property
    def is_poison(self) -> bool:
        """Anything else may be a score that is undefined, or a minimum that was reset."""
        return self.is_trained or (self.worst == "nan" and self.is_tensor and self.owner != STATE)


def tracked_name(owner: str) -> str:
    return owner if owner.startswith("run.") else owner.partition(".")[0]


def find_nonfinite(
    snapshot: Snapshot, skipped: Collection[str], optimizers: Collection[str]
) -> list[Finding]:
    """Look through this process's share, with NumPy: torch's threads would compete with training."""
    return [
        Finding(
            owner,
            name,
            worst,
            is_tensor,
            owner in optimizers or (tracked_name(owner), name) in snapshot.trained,
        )
        for owner, captured in snapshot.objects.items()
        if owner not in skipped
        for name, worst, is_tensor in dict.fromkeys(_nonfinite_in(captured.state, captured, ""))
        if owner != FOUND or (owner, name) in snapshot.trained  # a loop may well keep a NaN that it has met
    ]


def judge(
    findings: Iterable[Finding], last: Manifest | None, is_start: bool
) -> tuple[list[Finding], list[str]]:
    """Return the faults, and the keys of what has been non-finite from the start."""
    if last and last.format == 1 and not last.unhealthy:  # which did not record that
        last, is_start = None, True
    faults, by_design = [], set(last.nonfinite_by_design if last else ())
    for found in findings:
        earlier = last.objects.get(tracked_name(found.owner)) if last else None
        is_new = earlier is None or found.name not in earlier.tensors
        if found.worst == "nan":
            is_expected = is_start and not found.is_trained
        elif found.is_trained:
            is_expected = is_new and (is_start or (last is None and found.worst == "-inf"))
        else:
            is_expected = is_new or found.worst == "-inf" or found.owner == STATE  # such as `best = inf`
        if is_expected:
            by_design.add(found.key)
        elif found.key not in by_design:
            faults.append(found)
    return faults, sorted(by_design)


def _nonfinite_in(node: Any, captured: Captured, key: str) -> Iterator[tuple[str, Worst, bool]]:
    """Yield each place, its worst value, and whether it is a tensor. A number has its outermost key."""
    if isinstance(node, list):
        for child in node:
            if isinstance(child, list | dict):
                yield from _nonfinite_in(child, captured, key)
    elif not isinstance(node, dict):
        return
    elif node.get("$float") == "nan":
        yield key or "value", "nan", False
    elif "$tensor" in node or "$array" in node:
        dtype, _, node = node.get("$array", (None, None, node))
        name = node["$tensor"]["name"]
        if (tensor := captured.tensors.get(name)) is not None:
            worst = _scan_array(np.frombuffer(raw_bytes(tensor), dtype)) if dtype else _scan_tensor(tensor)
            yield from [(name, worst, not dtype)] if worst else []
    else:
        for name, child in node.items():
            yield from _nonfinite_in(child, captured, key or ("" if name.startswith("$") else name))


def _scan_array(array: Any) -> Worst | None:
    if array.dtype.kind not in "fc" or np.isfinite(array).all():
        return None
    return "nan" if np.isnan(array).any() else "inf" if (array == np.inf).any() else "-inf"


def _scan_tensor(tensor: Tensor) -> Worst | None:
    if tensor.dtype not in _EXPONENTS:
        return None
    kind, infinity = _EXPONENTS[tensor.dtype]
    words = np.frombuffer(raw_bytes(tensor), kind)
    chunks = [words[at : at + _CHUNK] for at in range(0, len(words), _CHUNK)]
    if not (bad := [chunk for chunk in chunks if (chunk & infinity).max() == infinity]):
        return None
    if any((chunk & (np.iinfo(kind).max >> 1)).max() > infinity for chunk in bad):
        return "nan"
    return "inf" if any((chunk == infinity).any() for chunk in bad) else "-inf"
