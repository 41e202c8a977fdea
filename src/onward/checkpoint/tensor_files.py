"""Tensors to the bytes of a safetensors file, and a stored tensor back into a live one.

The safetensors library reads these files but does not write them: it cannot stream to a remote file,
sync, or say where each tensor lies, which the checksums and the restore in place need.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from onward.checkpoint.codec.values import dtype_name
from onward.checkpoint.manifest import DTYPES, FileEntry, TensorEntry, checksum
from onward.checkpoint.reading import Checkpoint
from onward.distributed.sharded.shards import local_part, shard_of
from onward.errors import DamageError, OnwardError


def raw_bytes(tensor: Tensor) -> memoryview:
    """The tensor's values in row-major order: its own memory where that is laid out so, else a copy."""
    if not tensor.numel():
        return memoryview(bytearray())
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # By way of DLPack, because .numpy() would forbid the user's tensor ever to be resized.
    return from_dlpack(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)).numpy().data


def describe(tensor: Tensor) -> TensorEntry:
    return TensorEntry(
        dtype=dtype_name(tensor), shape=list(tensor.shape), checksum=checksum(raw_bytes(tensor))
    )


def header_for(tensors: Mapping[str, tuple[str, list[int]]]) -> bytes:
    """Of a file in which tensors of these types and shapes follow each other, in this order."""
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape) in tensors.items():
        code, width = DTYPES[dtype]
        start, end = end, end + width * math.prod(shape)
        table[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def lay_out(
    file: str, tensors: Mapping[str, Tensor]
) -> tuple[list[bytes | memoryview], FileEntry, dict[str, TensorEntry]]:
    """A file's contents in pieces, and its entries for the manifest."""
    # Wider types come first, so that every tensor is aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
    entries = {name: describe(tensor) for name, tensor in tensors.items()}
    header = header_for({name: (entry.dtype, entry.shape) for name, entry in entries.items()})
    end = len(header)
    for entry in entries.values():
        entry.file, entry.offset, end = file, end, end + entry.size
    summary = FileEntry(size=end, header_size=len(header), header_checksum=checksum(header))
    return [header, *map(raw_bytes, tensors.values())], summary, entries


def read_into(checkpoint: Checkpoint, owner: str, name: str, target: Tensor) -> None:
    entry = checkpoint.manifest.objects[owner].tensors[name]
    shard = shard_of(target)
    start, target = shard.start if shard else 0, local_part(target)
    if shard is None and checkpoint.receive(owner, name, target):
        return
    if entry.is_left_out:
        if describe(target).checksum != entry.checksum:
            _read_frozen(checkpoint, owner, name, target)
    elif target.is_cpu and target.is_contiguous() and not (target.is_conj() or target.is_neg()):
        checkpoint.read_into(name, entry, raw_bytes(target), start)
        torch.autograd.graph.increment_version(target)
    else:
        staged = torch.empty(target.shape, dtype=target.dtype, device="cpu")
        checkpoint.read_into(name, entry, raw_bytes(staged), start)
        target.detach().copy_(staged)


def _read_frozen(checkpoint: Checkpoint, owner: str, name: str, target: Tensor) -> None:
    if (holder := checkpoint.frozen_holder) is None:
        raise OnwardError(
            f"{checkpoint} leaves out the frozen tensor {owner}.{name}, and the one built now differs "
            "from the one trained with. Build the model from the same pretrained weights as before."
        )
    held = holder.manifest.objects[owner].tensors.get(name) if owner in holder.manifest.objects else None
    if (
        not held
        or held.is_left_out
        or held.checksum != checkpoint.manifest.objects[owner].tensors[name].checksum
    ):
        raise DamageError(f"{holder} lacks the frozen tensor {owner}.{name}, which {checkpoint} needs")
    with holder:
        read_into(holder, owner, name, target)


def read_tensor(checkpoint: Checkpoint, owner: str, name: str) -> Tensor:
    tensor = new_tensor(checkpoint.manifest.objects[owner].tensors[name])
    read_into(checkpoint, owner, name, tensor)
    return tensor


def new_tensor(entry: TensorEntry) -> Tensor:
    return torch.empty(entry.shape, dtype=getattr(torch, entry.dtype), device="cpu")
