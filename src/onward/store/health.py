"""Finds NaN and infinities in a snapshot, and tells those that are by design from those that are a fault.

A mask of -inf or an observer's first `min = inf` is there from the value's first checkpoint. Whatever turns
non-finite later is a fault.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onward.store.manifest import STATE, Manifest
from onward.store.snapshot import Snapshot
from onward.store.tensor_files import raw_bytes
from onward.store.tracked import Captured

# For each floating type: the integer type of its size, and its exponent's bits. All ones is NaN or infinity.
_EXPONENTS: dict[torch.dtype, tuple[Any, int]] = {
    torch.float16: (np.uint16, 0x7C00),
    torch.bfloat16: (np.uint16, 0x7F80),
    torch.float32: (np.uint32, 0x7F80_0000),
    torch.complex64: (np.uint32, 0x7F80_0000),
    torch.float64: (np.uint64, 0x7FF0_0000_0000_0000),
}
_CHUNK = 2**18


class Finding(NamedTuple):
    owner: str
    name: str
    has_nan: bool
    is_trained: bool

    @property
    def key(self) -> str:
        """The same for an object and for the copy of it that `run.keep` made."""
        return f"{tracked_name(self.owner)}/{self.name}/{'nan' if self.has_nan else 'inf'}"


def tracked_name(owner: str) -> str:
    return owner if owner.startswith("run.") else owner.partition(".")[0]


def find_nonfinite(snapshot: Snapshot, skipped: Collection[str]) -> list[Finding]:
    """Look through this process's share, with NumPy: torch's threads would compete with training."""
    return [
        Finding(owner, name, has_nan, (owner, name) in snapshot.trained)
        for owner, captured in snapshot.objects.items()
        if owner not in skipped
        for name, has_nan in dict.fromkeys(_nonfinite_in(captured.state, captured, ""))
    ]


def judge(
    findings: Iterable[Finding], last: Manifest | None, optimizers: Collection[str]
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the faults by object, and the keys of all that is non-finite by design."""
    if last and last.format == 1 and not last.unhealthy:  # which did not record what is by design
        last = None
    faults: dict[str, set[str]] = {}
    by_design = set(last.nonfinite_by_design if last else ())
    for found in findings:
        earlier = last.objects.get(tracked_name(found.owner)) if last else None
        is_new = earlier is None or found.name not in earlier.tensors
        is_known_fault = last is not None and found.name in last.unhealthy.get(tracked_name(found.owner), ())
        is_suspect = found.owner in optimizers or (found.has_nan and (found.is_trained or last is not None))
        if is_new and not (is_suspect or is_known_fault):
            by_design.add(found.key)
        elif found.key not in by_design and (found.has_nan or found.owner != STATE):  # `best = inf` is usual
            faults.setdefault(found.owner, set()).add(found.name)
    return {owner: sorted(names) for owner, names in faults.items()}, sorted(by_design)


def _nonfinite_in(node: Any, captured: Captured, key: str) -> Iterator[tuple[str, bool]]:
    """Yield each place, with whether it holds NaN. A plain number is known by its outermost key."""
    if isinstance(node, list):
        for child in node:
            if isinstance(child, list | dict):
                yield from _nonfinite_in(child, captured, key)
    elif not isinstance(node, dict):
        return
    elif node.get("$float") == "nan":
        yield key or "value", True
    elif "$tensor" in node or "$array" in node:
        dtype, _, node = node.get("$array", (None, None, node))
        name = node["$tensor"]["name"]
        if (tensor := captured.tensors.get(name)) is not None:
            has_nan = _scan_array(np.frombuffer(raw_bytes(tensor), dtype)) if dtype else _scan_tensor(tensor)
            yield from [] if has_nan is None else [(name, has_nan)]
    else:
        for name, child in node.items():
            yield from _nonfinite_in(child, captured, key or ("" if name.startswith("$") else name))


def _scan_array(array: Any) -> bool | None:
    """None if all is finite, and else whether there is a NaN."""
    return None if array.dtype.kind not in "fc" or np.isfinite(array).all() else bool(np.isnan(array).any())


def _scan_tensor(tensor: Tensor) -> bool | None:
    if tensor.dtype not in _EXPONENTS:
        return None
    kind, exponent = _EXPONENTS[tensor.dtype]
    words = np.frombuffer(raw_bytes(tensor), kind)
    chunks = [words[at : at + _CHUNK] for at in range(0, len(words), _CHUNK)]
    if not (bad := [chunk for chunk in chunks if (chunk & exponent).max() == exponent]):
        return None
    magnitude = np.iinfo(kind).max >> 1
    return any((chunk & magnitude).max() > exponent for chunk in bad)
