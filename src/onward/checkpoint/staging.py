"""A private copy of the tracked state, which the writer can take its time over."""

import ctypes
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from threading import Thread

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from onward.checkpoint.division import Key, share_of
from onward.checkpoint.frozen import Frozen
from onward.checkpoint.manifest import FOUND, TensorEntry
from onward.checkpoint.pinning import pinned_memory
from onward.checkpoint.tracked import Captured, Tracked
from onward.distributed.sharded.shards import address, is_sharded
from onward.errors import OnwardError

_LARGE = 2**17  # bytes. Whole pages for such a tensor waste a thirty-second at most.
_ALIGNMENT = 16

Name = tuple[str, str]
Block = tuple[torch.device, tuple[tuple[Name, torch.Size, torch.dtype], ...]]
"""Tensors of one device whose buffers are allocated together."""


@dataclass
class Snapshot:
    """Holds the tracked state of one save, on its way to the files."""

    objects: dict[str, Captured] = field(default_factory=dict)
    left_out: dict[str, dict[str, TensorEntry]] = field(default_factory=dict)
    own: Collection[Key] = ()
    """What differs from process 0's."""
    trained: set[Key] = field(default_factory=set)
    kept: list[tuple[list[str], dict[str, str]]] = field(default_factory=list)
    """The names of each set of kept weights, and the tracked object that each of its `objects` stands for."""
    await_copies: Callable[[], None] = lambda: None
    """Call before the tensors are read."""

    def add_kept(self, names: list[str], weights: "Snapshot") -> None:
        owners = {f"{owner}.kept{len(self.kept)}": owner for owner in weights.objects}
        for key, owner in owners.items():
            self.objects[key], self.left_out[key] = weights.objects[owner], weights.left_out[owner]
        self.kept.append((names, owners))


class StateStager:
    """Takes snapshots into the same host buffers each time. Only the newest one is valid."""

    def __init__(self, tracked: Tracked, frozen: Frozen) -> None:
        self.tracked = tracked
        self.frozen = frozen
        self._buffers: dict[Block, dict[Name, Tensor]] = {}
        self._preparing: Thread | None = None

    @property
    def lends_the_state(self) -> bool:
        """A model is sharded on CPUs because host memory is short, so it is not copied: await its save."""
        return any(is_sharded(each) and each.is_cpu for each in self.tracked.all_parameters())

    def prepare(self, rank: int, processes: int) -> None:
        """Make the buffers that the optimizers' state will need. Touching new memory takes long."""
        if self.lends_the_state or (self._preparing and self._preparing.is_alive()):
            return
        with suppress(OnwardError):  # which the save reports
            objects = {name: self.tracked.capture(name) for name in self.tracked.parts}
            tensors = {
                (owner, name): t for owner, each in objects.items() for name, t in each.tensors.items()
            }
            whole = {
                key: (t.nbytes, "") for key, t in tensors.items() if key[1] not in objects[key[0]].shards
            }
            share = share_of(rank, dict(whole.items()), [set() for _ in range(processes)])
            large = {
                key: tensor
                for key, tensor in tensors.items()
                if key[0] in self.tracked.optimizers and (key in share or key not in whole)
                if tensor.nbytes >= _LARGE
            }
            if wanted := [block for block in _blocks_of(large) if block not in self._buffers]:
                self._preparing = Thread(target=self._make, args=(wanted,), name="onward-buffers")
                self._preparing.start()

    def _make(self, wanted: list[Block]) -> None:
        for block in wanted:
            self._buffers[block] = _allocate(block)
            for buffer in self._buffers[block].values():
                ctypes.memset(buffer.data_ptr(), 0, buffer.nbytes)  # on this thread alone, unlike zero_()

    def look(self, step: int) -> Snapshot:
        """All that there is to write. Its tensors are still the live ones."""
        return self._look_at([*self.tracked.parts, FOUND], self.frozen.is_left_out_of(step))

    def look_at_weights(self) -> Snapshot:
        return self._look_at(self.tracked.holders_of_weights(), leaves_out=True)

    def _look_at(self, owners: Iterable[str], leaves_out: bool) -> Snapshot:
        snapshot, trained = Snapshot(), self._trained_addresses()
        for owner in owners:
            captured = snapshot.objects[owner] = self.tracked.capture(owner)
            snapshot.trained |= {
                (owner, name) for name, t in captured.tensors.items() if t.data_ptr() in trained
            }
            may_leave_out = leaves_out and owner in self.tracked.modules
            snapshot.left_out[owner] = self.frozen.left_out(owner, captured) if may_leave_out else {}
            for name in snapshot.left_out[owner]:
                del captured.tensors[name]
        return snapshot

    def copy(self, snapshot: Snapshot, share: Collection[Key] | None) -> None:
        """Put copies in the place of this process's share of the tensors, and drop the rest."""
        live = {}
        if self._preparing:
            self._preparing.join()
        for owner, captured in snapshot.objects.items():
            for name, tensor in captured.tensors.items():
                shard = captured.shards.get(name)
                if not shard.is_copy if shard else share is None or (owner, name) in share:
                    live[owner, name] = tensor
            captured.tensors.clear()

        copied = () if self.lends_the_state else {*self.tracked.parts, FOUND}  # kept weights are a copy
        blocks = _blocks_of({key: tensor for key, tensor in live.items() if key[0] in copied})
        # Stale buffers go first, so that there is never more than one copy of the state.
        self._buffers = {block: self._buffers[block] for block in blocks if block in self._buffers}
        self._buffers |= {block: _allocate(block) for block in blocks if block not in self._buffers}
        buffers = {key: buffer for block in self._buffers.values() for key, buffer in block.items()}
        from_gpu = []
        for (owner, name), tensor in live.items():
            buffer = snapshot.objects[owner].tensors[name] = buffers.get((owner, name), tensor)
            if buffer is tensor:
                continue
            if tensor.is_cuda:
                from_gpu.append((buffer, tensor))
            else:
                buffer.copy_(tensor)
        if from_gpu:
            snapshot.await_copies = _start_copies(from_gpu)

    def _trained_addresses(self) -> set[int]:
        """An overflow that a GradScaler keeps from the weights still reaches batch norm's statistics."""
        modules = (sub for module in self.tracked.modules.values() for sub in module.modules())
        statistics = [buffer for norm in modules if isinstance(norm, _NormBase) for buffer in norm.buffers()]
        return {
            address(t) for t in (*self.tracked.parameters(), *statistics) if not torch.nn.parameter.is_lazy(t)
        }

    def close(self) -> None:
        if self._preparing:
            self._preparing.join()
        self._buffers = {}


def _start_copies(pairs: list[tuple[Tensor, Tensor]]) -> Callable[[], None]:
    """On a side stream of each GPU. Later kernels wait for it, and the host does not."""
    copied = []
    for device in {tensor.device for _, tensor in pairs}:
        main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            for buffer, tensor in pairs:
                if tensor.device == device:
                    buffer.copy_(tensor, non_blocking=True)
        copied.append(side.record_event())
        main.wait_stream(side)

    def wait() -> None:
        for event in copied:
            event.synchronize()

    return wait


def _blocks_of(tensors: Mapping[Name, Tensor]) -> list[Block]:
    """Give each tensor a block of its own, except that a GPU's small ones share their pages."""
    members: dict[tuple[torch.device, Name | None], list[tuple[Name, torch.Size, torch.dtype]]] = {}
    for name, tensor in tensors.items():
        shares = tensor.is_cuda and tensor.nbytes < _LARGE
        members.setdefault((tensor.device, None if shares else name), []).append(
            (name, tensor.shape, tensor.dtype)
        )
    return [(device, tuple(each)) for (device, _), each in members.items()]


def _allocate(block: Block) -> dict[Name, Tensor]:
    device, members = block
    if device.type != "cuda":
        return {name: torch.empty(shape, dtype=dtype, device="cpu") for name, shape, dtype in members}
    sizes = [shape.numel() * dtype.itemsize for _, shape, dtype in members]
    *starts, end = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    memory = pinned_memory(end, device)
    return {
        name: memory[start : start + size].view(dtype).view(shape)
        for (name, shape, dtype), start, size in zip(members, starts, sizes, strict=True)
    }
