"""Reads a checkpoint once for all the processes that restore it.

Each process reads and verifies one share of the tensors, all at the same time. It holds that share in host
memory, as it does for a save, until each tensor has been broadcast. The order in which a restore needs the
tensors is not known in advance, so rank 0 announces each one as it comes to it, and the others follow.
A process reads for itself whatever is not announced: its shards, and state that is its own.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from onward.checkpoint.manifest import Manifest, TensorEntry
from onward.checkpoint.reading import Checkpoint, Extent, extents_in, extents_of
from onward.checkpoint.tensor_files import raw_bytes
from onward.distributed.group import Group, PeerLost
from onward.distributed.sharded.shards import is_sharded
from onward.errors import OnwardError
from onward.storage.folder import Folder

_OCCASION = "the restore"
_END = -1


class SharedCheckpoint(Checkpoint):
    """A checkpoint that all processes open, verify and restore together. Damage is raised on all."""

    def __init__(self, group: Group, folder: Folder, step: int) -> None:
        self._group = group
        self._broadcasts: _Broadcasts | None = None
        super().__init__(folder, step)
        # As stored. Each process puts its own state in the place of rank 0's in `manifest`.
        self._objects, self._all_objects = dict(self.manifest.objects), self.manifest.all_objects()

    def _open(self) -> Manifest:
        group = self._group
        manifest = self._parse(group.on_rank_zero(_OCCASION, self._read_manifest))
        files = list(manifest.files)[group.rank :: group.size]
        group.on_each(_OCCASION, partial(self._require_sizes, manifest, files))
        return manifest

    def verify(self, only: str | None = None) -> None:
        if not only:
            self.verify_headers()
        self._verify(extents_in([self._objects[only]] if only else self._all_objects))

    def _verify(self, extents: list[Extent]) -> None:
        extents = sorted(extents)
        readers = _readers([extent.size for extent in extents], self._group.size)
        own = [extent for extent, reader in zip(extents, readers, strict=True) if reader == self._group.rank]
        self._group.on_each(_OCCASION, partial(super()._verify, own))

    @contextmanager
    def sharing(self, owners: Collection[str], parameters: Sequence[Tensor]) -> Iterator[None]:
        """Read these objects' tensors in shares, for the restore in the block. Its errors are raised on all.

        Rank 0's `owners` count. The `parameters` tell which tensors will be shards, and the device.
        """
        group = self._group
        if group.size == 1:
            yield
            return
        device = parameters[0].device if parameters else torch.device("cpu")
        sharded = {tuple(parameter.shape) for parameter in parameters if is_sharded(parameter)}
        reports = group.share(
            _OCCASION, (device.type, (list(owners), sharded) if group.is_rank_zero else None)
        )
        if any(kind != "cuda" for kind, _ in reports):
            device = torch.device("cpu")
        assert reports[0][1] is not None
        plan = self._plan(*reports[0][1])
        self._broadcasts = _Broadcasts(
            group, device, plan, group.on_each(_OCCASION, partial(self._hold, plan))
        )
        failure = None
        try:
            yield
        except PeerLost:
            raise
        except OnwardError as error:
            failure = error
        finally:
            broadcasts, self._broadcasts = self._broadcasts, None
        broadcasts.finish()
        group.on_each(_OCCASION, partial(_raise, failure))

    def receive(self, owner: str, name: str, target: Tensor) -> bool:
        if self._broadcasts is None or (data := self._broadcasts.take(owner, name)) is None:
            return False
        target.detach().copy_(data.view(target.dtype).view(target.shape))
        return True

    def _plan(self, owners: list[str], sharded: set[tuple[int, ...]]) -> list["_Shared"]:
        """Choose the tensors that every process needs whole. Moments are sharded as their parameters are."""
        is_same_count, entries = self.manifest.processes == self._group.size, []
        for owner in filter(self._objects.__contains__, owners):
            stored = self._objects[owner]
            differing = {name for own in stored.own.values() for name in own.tensors if is_same_count}
            entries += [
                (owner, name, entry)
                for name, entry in stored.tensors.items()
                if entry.size
                and not (entry.is_left_out or name in differing or tuple(entry.shape) in sharded)
            ]
        entries.sort(key=lambda item: extents_of(*item[1:])[0])
        readers = _readers([entry.size for *_, entry in entries], self._group.size)
        return [_Shared(*item, reader) for item, reader in zip(entries, readers, strict=True)]

    def _hold(self, plan: list["_Shared"]) -> dict[int, Tensor]:
        """Read this process's share, and return each tensor's bytes by its number in the plan."""
        held, wanted = {}, list[tuple[Extent, memoryview | None]]()
        for number, (_, name, entry, reader) in enumerate(plan):
            if reader == self._group.rank:
                held[number] = torch.empty(entry.size, dtype=torch.uint8, device="cpu")
                rest = raw_bytes(held[number])
                for extent in extents_of(name, entry):
                    wanted.append((extent, rest[: extent.size]))
                    rest = rest[extent.size :]
        self._read_all(wanted)
        return held


class _Shared(NamedTuple):
    """A tensor that one process reads for all."""

    owner: str
    name: str
    entry: TensorEntry
    reader: int


class _Broadcasts:
    """Broadcasts the tensors of a plan, each at most once, in the order in which rank 0 takes them.

    Another process joins every broadcast, also of a tensor that it does not want, so none waits for ever.
    """

    def __init__(
        self, group: Group, device: torch.device, plan: list[_Shared], held: dict[int, Tensor]
    ) -> None:
        self._group = group
        self._device = device
        self._plan = plan
        self._held = held
        self._unsent = {(each.owner, each.name): number for number, each in enumerate(plan)}
        self._has_ended = not plan

    def take(self, owner: str, name: str) -> Tensor | None:
        """Return a tensor's bytes, or None if this process has to read them itself."""
        wanted = self._unsent.get((owner, name))
        while wanted is not None and not self._has_ended:
            number, data = self._next(wanted)
            if number == wanted:
                return data
        return None

    def finish(self) -> None:
        while not self._has_ended:
            self._next(_END)

    def _next(self, wanted: int) -> tuple[int, Tensor | None]:
        group, announced = self._group, torch.tensor([wanted], device="cpu")
        with group.connected():
            dist.broadcast(announced, 0, group.channel)
            if (number := int(announced)) == _END:
                self._has_ended = True
                return number, None
            owner, name, entry, reader = self._plan[number]
            del self._unsent[owner, name]
            if reader == group.rank:
                data = self._held.pop(number).to(self._device)
            else:
                data = torch.empty(entry.size, dtype=torch.uint8, device=self._device)
            # GPUs use the group that sums their gradients, whose links are the fast ones.
            dist.broadcast(data, reader, group.channel if data.is_cpu else None)
        return number, data


def _readers(sizes: list[int], processes: int) -> list[int]:
    """Cut the items into consecutive runs of about equal size, and return the rank that reads each item."""
    total, before, readers = sum(sizes) + 1, 0, []
    for size in sizes:
        readers.append((before + size // 2) * processes // total)
        before += size
    return readers


def _raise(error: OnwardError | None) -> None:
    if error:
        raise error
