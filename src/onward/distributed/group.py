"""Sends small Python values between the ranks. With one process, nothing here touches torch.distributed.

All ranks must make the same calls in the same order. Each call names its `occasion`, so ranks that are at
different places in the program get an error instead of each other's messages.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from onward.distributed.ordered_sum import cut
from onward.errors import DamageError, OnwardError, RunFailure

T = TypeVar("T")
_SLOT = 1024  # most messages fit, and so take one round
_LENGTH = 8
FIRST_ERROR = "first error"

# Renamed in torch 2.13.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class PeerLost(RunFailure):
    """Another rank has ended, and its error is the one that matters."""


@dataclass
class Group:
    """The ranks of a run, as one of them sees them, with collectives for Python values."""

    rank: int = 0
    size: int = 1
    channel: Any = None
    """A Gloo group, so that no message waits for a GPU."""
    notes: Any = None
    """A key-value store that belongs to this start alone, for what must not block."""
    writers: "Group | None" = None
    """The same processes over another channel, for the threads that write checkpoints."""
    deals_in_rounds = False
    """Set for a sharded model, whose ranks add up each round of slices together."""

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def own_slices(self, slices: int, rank: int | None = None) -> range:
        """Return the slices that a rank computes, by default this one."""
        rank = self.rank if rank is None else rank
        return range(rank, slices, self.size) if self.deals_in_rounds else cut(slices, self.size)[rank]

    def share(self, occasion: str, value: T) -> list[T]:
        """All-gather a value: return every rank's, in the order of the ranks."""
        if self.size == 1:
            return [value]
        message = pickle.dumps((occasion, value))
        slots = self._exchange(len(message).to_bytes(_LENGTH, "little") + message[: _SLOT - _LENGTH], _SLOT)
        longest = max(int.from_bytes(slot[:_LENGTH], "little") for slot in slots)
        fits = longest <= _SLOT - _LENGTH
        messages = [slot[_LENGTH:] for slot in slots] if fits else self._exchange(message, longest)
        occasions, values = zip(*map(pickle.loads, messages), strict=True)
        if others := [rank for rank, other in enumerate(occasions) if other != occasions[0]]:
            raise OnwardError(
                f"The processes have parted ways: process 0 is at {occasions[0]}, and process {others[0]} at "
                f"{occasions[others[0]]}. All must run the same loops. Base a `break` only on values that "
                "all share, or end the run with run.finish(), which any one of them may call."
            )
        return list(values)

    def on_each(self, occasion: str, work: Callable[[], T]) -> T:
        """Do the work on every rank. If it raises an `OnwardError` on one, raise that on all."""
        if self.size == 1:
            return work()
        result: Any = None
        own_error = None
        try:
            result = work()
        except OnwardError as error:
            kind = next(kind for kind in (DamageError, RunFailure, OnwardError) if isinstance(error, kind))
            own_error = kind(str(error))
        for shared_error in filter(None, self.share(occasion, own_error)):
            raise shared_error
        return result  # type: ignore[no-any-return]

    def on_rank_zero(self, occasion: str, work: Callable[[], T]) -> T:
        """Do the work on rank 0, and give its result or its `OnwardError` to all ranks."""
        result = self.on_each(occasion, lambda: work() if self.is_rank_zero else None)
        return self.broadcast(result, 0)  # type: ignore[return-value]

    def broadcast(self, value: T, source: int) -> T:
        """Return the value that the rank `source` has given."""
        values = [value]
        if self.size > 1:
            with self.connected():
                dist.broadcast_object_list(values, source, self.channel)
        return values[0]

    def collect(self, value: T) -> list[T]:
        """Gather values on rank 0, which suits large ones. The other ranks get an empty list."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_rank_zero else []
        with self.connected():
            dist.gather_object(value, values or None, 0, self.channel)
        return values

    def pass_on(self, value: T) -> T:
        """Send a value to the next rank, and return that of the one before."""
        received = [value]
        if self.size > 1:
            send = partial(dist.send_object_list, [value], (self.rank + 1) % self.size, self.channel)
            receive = partial(dist.recv_object_list, received, (self.rank - 1) % self.size, self.channel)
            with self.connected():
                for work in (receive, send) if self.rank % 2 else (send, receive):
                    work()
        return received[0]

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Let rank 0 work as if it were the only one."""
        others = self.size, self.writers
        self.size, self.writers = 1, None
        try:
            yield
        finally:
            self.size, self.writers = others

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Turn the errors of torch.distributed into `PeerLost`, since they do not name the cause."""
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and "gloo" not in str(error):
                raise
            raise PeerLost(self._first_error() or _LOST) from error

    def _first_error(self) -> str | None:
        try:
            return self.notes.get(FIRST_ERROR).decode() if self.notes.check([FIRST_ERROR]) else None
        except RuntimeError:  # the store went with its host
            return None

    def _exchange(self, message: bytes, size: int) -> list[bytes]:
        everyone = bytearray(size * self.size)
        own = torch.frombuffer(bytearray(message.ljust(size, b"\0")), dtype=torch.uint8)
        with self.connected():
            all_gather(torch.frombuffer(everyone, dtype=torch.uint8), own, self.channel)
        return [bytes(everyone[start : start + size]) for start in range(0, len(everyone), size)]


_LOST = "Another process of this run has ended or stopped answering. The same command resumes."
