"""A witness is a record of the few steps after a checkpoint. A resume computes them again, and compares.

Large tensors are sampled, since a change in how a step is computed moves nearly every number.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
import xxhash
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor

from onward.checkpoint.tensor_files import raw_bytes
from onward.distributed.group import Group
from onward.distributed.sharded.shards import local_part, shard_of
from onward.errors import OnwardError
from onward.storage.folder import Folder

WITNESS = "witness.json"
_MOST_WITNESSES = 4  # a resume may have to go back past damaged checkpoints
_MOST_BYTES = 2**26
_SAMPLE, _PROJECTED, _PROJECTIONS = 256, 2**14, 4
_ROUNDING = 0.05  # as a share of a batch's norm. Other data is about 1.4 away.


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="constants")


class Batch(_Record):
    """Stands for one slice of a batch."""

    digest: str
    numbers: list[float]
    """The norm, and sums with random signs, which rounding hardly moves."""

    def is_far_from(self, other: "Batch") -> bool:
        pairs = zip(self.numbers, other.numbers, strict=False)
        return any(abs(a - b) > _ROUNDING * max(self.numbers[0], other.numbers[0]) for a, b in pairs)


class Observation(_Record):
    """What was seen of one step. One that was only loaded has no `state`."""

    batches: dict[int, Batch] = {}
    state: dict[str, str] | None = None
    """Digests of the weights, the optimizers and the waiting gradients."""
    has_moved: bool = False
    values: dict[str, str] = {}
    """What was logged, and found."""


class Witness(_Record):
    """The steps after one checkpoint, and how they were computed."""

    environment: dict[str, Any]
    processes: int
    sources: dict[str, str]
    steps: dict[int, Observation] = {}


class _Witnesses(_Record):
    by_checkpoint: dict[str, Witness] = {}


class WitnessFile:
    """Holds the witnesses of the newest checkpoints, and writes them on a thread."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._all = _Witnesses()
        self._unwritten: bytes | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        with suppress(ValidationError):  # a damaged one proves nothing, and must not cost the run
            if 0 < (folder.size(WITNESS) or 0) < _MOST_BYTES:
                self._all = _Witnesses.model_validate_json(folder.read(WITNESS))

    def get(self, checkpoint: str | None) -> Witness | None:
        return self._all.by_checkpoint.get(checkpoint or "")

    def put(self, checkpoint: str, witness: Witness) -> None:
        newest = [*(self._all.by_checkpoint | {checkpoint: witness}).items()][-_MOST_WITNESSES:]
        self._all.by_checkpoint = dict(newest)
        with self._lock:
            self._unwritten = self._all.model_dump_json().encode()
            if self._thread is None:
                self._thread = threading.Thread(target=self._write, name="onward-witness", daemon=True)
                self._thread.start()

    def wait(self) -> None:
        if thread := self._thread:
            thread.join()

    def _write(self) -> None:
        while True:
            with self._lock:
                contents, self._unwritten = self._unwritten, None
                if contents is None:
                    self._thread = None
                    return
            with suppress(OSError, OnwardError):  # the next save reports a full disk or a lost lock
                self._folder.write(WITNESS, [contents])


def sampled_digest(tensors: Iterable[Tensor], group: Group | None = None) -> str:
    """Digest some hundred numbers of each tensor, with one transfer for each type and device.

    With a `group`, all of whose ranks call this, rank 0 gets for sharded tensors the digest of whole ones.
    """
    samples: dict[Any, list[Tensor]] = {}
    with torch.no_grad():
        for tensor in tensors:
            shard, local = shard_of(tensor) if group else None, local_part(tensor)
            dense = local.coalesce().values() if local.is_sparse else local
            if dense.layout is torch.strided and not (dense.is_quantized or dense.is_meta):
                flat = dense.reshape(-1)
                stride = (tensor if shard else flat).numel() // _SAMPLE | 1
                first = -(shard.start // flat.itemsize) % stride if shard else 0
                is_own = shard or not group or group.is_rank_zero
                samples.setdefault((flat.dtype, flat.device), []).append(
                    flat[first::stride] if is_own else flat[:0]
                )
        running = xxhash.xxh3_64()
        for _, alike in sorted(samples.items(), key=lambda item: str(item[0][0])):
            joined = torch.cat(alike)
            if group:
                parts = [bytes(raw_bytes(part)) for part in joined.cpu().split(list(map(len, alike)))]
                running.update(b"".join(chain.from_iterable(zip(*group.collect(parts), strict=True))))
            else:
                running.update(raw_bytes(joined))
    return running.hexdigest()


def describe_batch(batch: Any) -> Batch:
    running, numbers = xxhash.xxh3_64(), [np.zeros(0)]
    for leaf in _leaves(batch, depth=8):
        if isinstance(leaf, Tensor):
            running.update(f"{leaf.dtype}{list(leaf.shape)}".encode())
            running.update(raw_bytes(leaf))
            flat = torch.view_as_real(leaf).reshape(-1) if leaf.is_complex() else leaf.reshape(-1)
            sample = flat[:: len(flat) // _PROJECTED | 1].cpu()
            numbers.append(
                (sample if sample.dtype is torch.float64 else sample.float()).numpy().astype(float)
            )
        else:
            running.update(leaf.encode(errors="replace"))
    values = np.nan_to_num(np.concatenate(numbers), nan=0, posinf=0, neginf=0).clip(-1e100, 1e100)
    noise = xxhash.xxh3_64(b"signs").intdigest() * np.arange(
        1, len(values) + 1, dtype=np.uint64
    ) ** np.uint64(2)
    signs = [(noise >> np.uint64(63 - bit)) & np.uint64(1) for bit in range(_PROJECTIONS)]
    sums = [float((values * (2.0 * each - 1)).sum()) for each in signs]
    return Batch(digest=running.hexdigest(), numbers=[float(np.sqrt(np.square(values).sum())), *sums])


def _leaves(value: Any, depth: int) -> Iterator[Tensor | str]:
    """Yield the numbers and texts in a batch. Anything else may differ between starts."""
    if isinstance(value, Tensor):
        dense = value.detach().coalesce().values() if value.is_sparse else value.detach()
        yield from (
            [dense] if dense.layout is torch.strided and not (dense.is_nested or dense.is_quantized) else []
        )
    elif isinstance(value, str | bytes):
        yield ascii(value)
    elif isinstance(value, bool | int | float):
        yield (
            torch.tensor(float(value), dtype=torch.float64, device="cpu")
            if abs(value) < 2**53
            else repr(value)
        )
    elif hasattr(type(value), "__array_interface__"):
        array = np.asarray(value)
        is_numeric = array.dtype.kind in "biuf"
        yield from (
            [torch.from_numpy(array.astype(np.float64))] if is_numeric else _leaves(array.tolist(), depth - 1)
        )
    elif depth > 0 and isinstance(value, list | tuple) and value and set(map(type, value)) <= {int, float}:
        yield from _leaves(np.array(value), depth)
    elif depth > 0:
        members = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", {})
        if isinstance(members, Mapping):
            members = [members[key] for key in sorted(members, key=str)]
        for member in () if callable(value) and not hasattr(value, "keys") else members:
            yield from _leaves(
                member, depth - 1 if isinstance(value, Mapping | list | tuple) else min(depth - 1, 3)
            )
