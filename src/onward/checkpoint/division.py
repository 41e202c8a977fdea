"""Which process writes which tensor of a checkpoint, and how their files add up to one manifest.

A tensor that all hold alike is written by one of them, so that each has about as much to write. Shards
are written by their holders. Whatever differs from process 0's is written again as that process's own.
"""

import heapq
import json
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onward.checkpoint.manifest import (
    FileEntry,
    Manifest,
    ObjectEntry,
    Own,
    Piece,
    TensorEntry,
    checksum,
    state_digest,
)
from onward.checkpoint.tensor_files import describe, raw_bytes
from onward.checkpoint.tracked import Captured
from onward.distributed.group import Group
from onward.distributed.sharded.owners import owned_wholes
from onward.distributed.sharded.shards import Shard

Key = tuple[str, str | None]
"""An object's name and a tensor's, or None for the rest of its state."""
Outline = dict[Key, tuple[int, str]]
"""Each key's size, and a value that is equal only where its contents are."""
_COLUMNS = 1021


class Written(NamedTuple):
    """One process's part of one object."""

    files: dict[str, FileEntry]
    tensors: dict[str, TensorEntry]
    shards: dict[str, Shard]
    own: set[str | None]
    state: Any
    """Only where it is the process's own."""
    wholes: dict[str, str]
    """The checksums of the sharded tensors that this process has put together."""


def outline(objects: dict[str, Captured]) -> Outline:
    found: Outline = {}
    for owner, captured in objects.items():
        found[owner, None] = 0, checksum(json.dumps(captured.state).encode())
        for name, tensor in captured.tensors.items():
            if name not in captured.shards:
                found[owner, name] = tensor.nbytes, f"{tensor.dtype}{tensor.shape}{contents(tensor)}"
    return found


def differences(own: Outline, of_rank_zero: Outline) -> set[Key]:
    return {key for key in own | of_rank_zero if own.get(key) != of_rank_zero.get(key)}


def share_of(rank: int, of_rank_zero: Outline, differing: list[set[Key]]) -> set[Key]:
    """The tensors, besides its shards, that a process is to write."""
    disputed = set().union(*differing)
    mine = differing[rank] | (disputed if rank == 0 else set())
    loads = [(0, process) for process in range(len(differing))]
    for key in sorted(of_rank_zero, key=lambda key: -of_rank_zero[key][0]):
        if key[1] is not None and key not in disputed:
            load, process = heapq.heappop(loads)
            heapq.heappush(loads, (load + of_rank_zero[key][0], process))
            if process == rank:
                mine.add(key)
    return mine


def complete(manifest: Manifest, objects: dict[str, Captured], parts: list[dict[str, Written]]) -> None:
    """Enter every process's files in the manifest. `objects` are process 0's."""
    for owner, captured in objects.items():
        tensors: dict[str, TensorEntry] = {}
        own: dict[str, Own] = {}
        for rank, part in enumerate(parts):
            written = part[owner]
            manifest.files |= written.files
            for name, entry in written.tensors.items():
                if name in written.shards:
                    _add_piece(tensors, name, written.shards[name], entry)
                elif name not in written.own:
                    tensors[name] = entry
            if written.own:
                kept_apart = {name: entry for name, entry in written.tensors.items() if name in written.own}
                own[str(rank)] = Own(digest="", state=written.state, tensors=kept_apart)
        for name, whole in chain.from_iterable(part[owner].wholes.items() for part in parts):
            tensors[name].checksum = whole
        digest = state_digest(captured.state, tensors)
        stored = ObjectEntry(
            kind=captured.kind, digest=digest, state=captured.state, tensors=tensors, own=own
        )
        for differing in own.values():
            differing.digest = state_digest(*stored.with_own(differing))
        manifest.objects[owner] = stored


def _add_piece(tensors: dict[str, TensorEntry], name: str, shard: Shard, part: TensorEntry) -> None:
    whole = tensors.setdefault(name, TensorEntry(dtype=part.dtype, shape=shard.shape, checksum=""))
    assert part.file is not None
    assert not part.size or shard.start == sum(piece.size for piece in whole.pieces)
    whole.pieces.append(Piece(file=part.file, offset=part.offset, size=part.size, checksum=part.checksum))


def whole_checksums(writers: Group, objects: dict[str, Captured]) -> dict[tuple[str, str], str]:
    """Give the checksums of some sharded tensors, so that no digest depends on the number of processes.

    All processes must call this, and each gets others.
    """
    keys = [(owner, name) for owner, captured in objects.items() for name in captured.shards]
    parts = [objects[owner].tensors.get(name, torch.empty(0)).cpu() for owner, name in keys]
    if not keys or writers.size == 1:
        return {key: describe(part).checksum for key, part in zip(keys, parts, strict=True)}
    sizes = list(zip(*writers.share("a save", [part.nbytes for part in parts]), strict=True))
    with writers.connected():
        return {
            keys[n]: checksum(raw_bytes(whole)) for n, whole in owned_wholes(parts, sizes, writers.channel)
        }


def contents(tensor: Tensor) -> str:
    """A value that is equal only where the bytes are."""
    return describe(tensor).checksum if tensor.is_cpu else sums_of_bytes(tensor)


def sums_of_bytes(tensor: Tensor) -> str:
    """Stands in for a checksum on a GPU, where a real one would need the whole tensor fetched."""
    flat = tensor.resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8)
    table_size = len(flat) - len(flat) % (8 * _COLUMNS)
    table = flat[:table_size]
    words = (table.clone() if table.storage_offset() % 8 else table).view(torch.int64).view(-1, _COLUMNS)
    sums = torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), flat[table_size:]])
    return checksum(raw_bytes(sums))
