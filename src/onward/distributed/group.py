"""How the processes tell each other small things. With one process, nothing here touches torch.distributed.

All processes must make the same calls in the same order. Each call names its occasion, so processes
that have parted ways get an error instead of each other's messages.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from onward.errors import DamageError, OnwardError, RunFailure

T = TypeVar("T")
_SLOT = 1024  # most messages fit, and so take one round
_LENGTH = 8
FIRST_ERROR = "first error"

# Renamed in torch 2.13.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class PeerLost(RunFailure):
    """Another process has gone, and its error is the one that matters."""


@dataclass
class Group:
    rank: int = 0
    size: int = 1
    channel: Any = None
    """A Gloo group, so that no message waits for a GPU."""
    notes: Any = None
    """A key-value store that belongs to this start alone, for what must not block."""
    writers: "Group | None" = None
    """The same processes over another channel, for the threads that write checkpoints."""

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def share(self, occasion: str, value: T) -> list[T]:
        """Every process's value, in the order of their ranks."""
        if self.size == 1:
            return [value]
        message = pickle.dumps((occasion, value))
        slots = self._exchange(len(message).to_bytes(_LENGTH, "little") + message[: _SLOT - _LENGTH], _SLOT)
        longest = max(int.from_bytes(slot[:_LENGTH], "little") for slot in slots)
        fits = longest <= _SLOT - _LENGTH
        messages = [slot[_LENGTH:] for slot in slots] if fits else self._exchange(message, longest)
        occasions, values = zip(*map(pickle.loads, messages), strict=True)
        if differing := [rank for rank, other in enumerate(occasions) if other != occasions[0]]:
            raise OnwardError(
                f"The processes have parted ways: process 0 is at {occasions[0]}, and process {differing[0]} at "
                f"{occasions[differing[0]]}. All must run the same loops. Base a `break` only on values that "
                "all share, or end the run with run.finish(), which any one of them may call."
            )
        return list(values)

    def on_each(self, occasion: str, work: Callable[[], T]) -> T:
        """Do the work in every process. If it is refused in one, it is in all."""
        if self.size == 1:
            return work()
        result: Any = None
        refusal = None
        try:
            result = work()
        except OnwardError as error:
            kind = next(kind for kind in (DamageError, RunFailure, OnwardError) if isinstance(error, kind))
            refusal = kind(str(error))
        for refusal_anywhere in filter(None, self.share(occasion, refusal)):
            raise refusal_anywhere
        return result  # type: ignore[no-any-return]

    def on_rank_zero(self, occasion: str, work: Callable[[], T]) -> T:
        """Do the work in process 0, and give its result or its refusal to all."""
        result = self.on_each(occasion, lambda: work() if self.is_rank_zero else None)
        return self.broadcast(result, 0)  # type: ignore[return-value]

    def broadcast(self, value: T, source: int) -> T:
        """The value that the process `source` has given."""
        values = [value]
        if self.size > 1:
            with self.connected():
                dist.broadcast_object_list(values, source, self.channel)
        return values[0]

    def collect(self, value: T) -> list[T]:
        """Like `share`, for large values that only process 0 needs. The others get an empty list."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_rank_zero else []
        with self.connected():
            dist.gather_object(value, values or None, 0, self.channel)
        return values

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Around calls of torch.distributed, whose errors do not say that a peer is the cause."""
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
