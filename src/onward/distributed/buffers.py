"""Starts every slice from the step's buffers, and keeps slice 0's changes, as DDP keeps rank 0's.

Otherwise a slice would depend on which slices the same process had computed before it.
"""

import warnings
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from onward.errors import OnwardWarning

Layout = tuple[torch.Size, torch.dtype]
Changes = dict[int, Layout | None]
"""By a buffer's number: its new shape and type, or None where they are as before."""


class Buffers:
    """Copies the modules' buffers, to find what a slice changes and to undo or broadcast that."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        owners = dict.fromkeys(owner for module in modules for owner in module.modules())
        self._places = [(owner, name) for owner in owners for name in owner._buffers]
        self._copies = {
            number: (buffer, buffer._version, buffer.detach().clone())
            for number, (owner, name) in enumerate(self._places)
            if (buffer := owner._buffers[name]) is not None and not nn.parameter.is_lazy(buffer)
        }

    def put_back(self) -> None:
        for number, (owner, name) in enumerate(self._places):
            if number in self._copies:
                buffer, _, copy = self._copies[number]
                owner._buffers[name] = buffer
                # Through .data, so that a graph kept for a later pass does not see a changed version.
                if buffer.shape != copy.shape:
                    buffer.data = copy.clone()
                elif 0 not in buffer.stride():  # a broadcast one cannot be written to, so it has not been
                    buffer.data.copy_(copy)
            elif not isinstance(owner._buffers[name], nn.UninitializedBuffer):
                owner._buffers[name] = None

    def changes(self) -> Changes:
        """Return what has changed since the copy, and warn of any change outside batch norm."""
        changes: Changes = {}
        for number, (owner, name) in enumerate(self._places):
            now, was = owner._buffers[name], self._copies.get(number)
            is_statistic = isinstance(owner, _NormBase)  # whose kernels leave the version alone
            if now is None or nn.parameter.is_lazy(now) or not (is_statistic or _differs(now, was)):
                continue
            layout = (now.shape, now.dtype)
            changes[number] = None if was and (was[2].shape, was[2].dtype) == layout else layout
            if not is_statistic:
                warnings.warn(
                    f"The buffer {type(owner).__name__}.{name} changes inside a slice, and only the first "
                    "slice's change is kept. Plain attributes that change with it are not put back, which "
                    "would break exactness. Update it after the slices, or build it at its full size.",
                    OnwardWarning,
                    stacklevel=1,
                )
        return changes

    def broadcast(self, changes: Changes, is_rank_zero: bool, device: torch.device) -> None:
        """Send rank 0's changes to the other ranks, whose buffers must be as in the copy."""
        buffers = []
        for number, layout in changes.items():
            owner, name = self._places[number]
            if layout and not is_rank_zero:
                owner._buffers[name] = torch.empty(layout[0], dtype=layout[1], device=device)
            buffers.append(owner._buffers[name].data)  # type: ignore[union-attr]
        # Wider types come first, so that each is aligned in the packet.
        buffers.sort(key=lambda buffer: -buffer.element_size())
        packet = torch.cat([buffer.reshape(-1).view(torch.uint8).to(device) for buffer in buffers])
        dist.broadcast(packet, 0)
        if not is_rank_zero:
            for buffer, received in zip(buffers, packet.split([b.nbytes for b in buffers]), strict=True):
                buffer.copy_(received.view(buffer.dtype).view(buffer.shape))


def _differs(now: Tensor, was: tuple[Tensor, int, Tensor] | None) -> bool:
    if was is None or now is not was[0] or now._version != was[1]:
        return True
    # A change through .data leaves the version alone. On a GPU, looking for it would cost a sync.
    return now.is_cpu and not now.is_sparse and not now.equal(was[2])
