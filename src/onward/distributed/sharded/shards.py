"""Tensors that FSDP2 has cut by rows, of which each process holds some."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from onward.errors import OnwardError


class Shard(NamedTuple):
    """Says which part of a tensor this process holds."""

    shape: list[int]
    """Of the whole."""
    start: int
    """Where this process's bytes begin in the whole."""
    is_copy: bool
    """Another process holds the same rows, and writes them."""


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "placements")  # importing DTensor to ask would slow every start


def local_part(tensor: Any) -> Tensor:
    return tensor._local_tensor.detach() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def address(tensor: Tensor) -> int:
    """Where a tensor begins in memory. Even an empty shard has a place of its own."""
    if not is_sharded(tensor):
        return tensor.data_ptr()
    local = local_part(tensor)
    return local.data_ptr() or local.untyped_storage()._cdata


def shard_of(tensor: Any) -> Shard | None:
    """None where every process holds the whole."""
    if not is_sharded(tensor) or all(placement.is_replicate() for placement in tensor.placements):
        return None
    cuts = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if len(cuts) > 1 or not tensor.placements[cuts[0]].is_shard(0):
        raise OnwardError(
            f"A tracked tensor is laid out as {tensor.placements}. A checkpoint can hold only tensors that "
            "are cut by rows, as fully_shard() cuts them by default."
        )
    mesh, rows = tensor.device_mesh, len(tensor)
    place = list(mesh.get_coordinate())
    first_row = min(rows, place.pop(cuts[0]) * -(-rows // mesh.size(cuts[0])))
    return Shard(
        list(tensor.shape), first_row * (tensor.numel() // max(1, rows)) * tensor.element_size(), any(place)
    )


def sharded_like(model: Any, local: Tensor) -> Tensor:
    """Make the sharded tensor of the model's shape of which `local` is this rank's part."""
    return type(model.data).from_local(  # type: ignore[no-any-return]
        local, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )


def replicated_like(model: Any, whole: Tensor) -> Tensor:
    """Wrap a tensor that all ranks hold alike, so that it can be computed with sharded ones."""
    from torch.distributed.tensor import DTensor

    with torch.no_grad():
        return DTensor.from_local(whole, model.device_mesh)


def plain(tensor: Any) -> Tensor:
    """Give a tensor's whole value. For a sharded one, all ranks must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def as_bytes(tensor: Tensor) -> Tensor:
    """View a tensor as bytes, since the back ends cannot send every type."""
    return tensor.contiguous().view(torch.uint8)
