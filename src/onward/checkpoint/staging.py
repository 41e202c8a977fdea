"""A private copy of the tracked state, which the writer can take its time over."""

import ctypes
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Thread

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from onward.checkpoint.division import Key, share_of
from onward.checkpoint.frozen import Frozen
from onward.checkpoint.manifest import FOUND, TensorEntry
from onward.checkpoint.tracked import Captured, Tracked
from onward.distributed.sharded.shards import address
from onward.errors import OnwardError

_WORTH_PREPARING = 2**17  # bytes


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
        self._buffers: dict[tuple[str, str], Tensor] = {}
        self._preparing: Thread | None = None

    def prepare(self, rank: int, processes: int) -> None:
        """Make the buffers that the optimizers' state will need. Touching new memory takes long."""
        if self._preparing and self._preparing.is_alive():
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
            wanted = {
                key: (tensor.shape, tensor.dtype, tensor.is_cuda)
                for key, tensor in tensors.items()
                if key[0] in self.tracked.optimizers and (key in share or key not in whole)
                if tensor.nbytes >= _WORTH_PREPARING and key not in self._buffers
            }
            if wanted:
                self._preparing = Thread(target=self._make, args=(wanted,), name="onward-buffers")
                self._preparing.start()

    def _make(self, wanted: dict[tuple[str, str], tuple[torch.Size, torch.dtype, bool]]) -> None:
        for key, (shape, dtype, is_pinned) in wanted.items():
            buffer = self._buffers[key] = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=is_pinned)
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

        # Stale buffers go first, so that there is never more than one copy of the state.
        self._buffers = {key: b for key, b in self._buffers.items() if key in live and _fits(b, live[key])}
        from_gpu = []
        for (owner, name), tensor in live.items():
            if owner not in self.tracked.parts and owner != FOUND:  # kept weights are a copy already
                snapshot.objects[owner].tensors[name] = tensor
                continue
            if (owner, name) not in self._buffers:
                self._buffers[owner, name] = torch.empty(
                    tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
                )
            buffer = snapshot.objects[owner].tensors[name] = self._buffers[owner, name]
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


def _fits(buffer: Tensor, tensor: Tensor) -> bool:
    return buffer.shape == tensor.shape and buffer.dtype == tensor.dtype
