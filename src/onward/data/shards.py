"""Reads a stream that is made of shards, as several readers that each take some of the shards.

A reader fills a window from a few open shards and shuffles it. Its mark is where those shards stood as the
window began, so a resume reads one window again and no checkpoint holds an example.

Which example comes when is part of the run folder's format: tests pin it.
"""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, NamedTuple

from onward import seeds
from onward.data.order import Indices, permutation
from onward.data.own_generators import OwnGenerators, Spared

Chunks = Iterator[tuple[Any, Any]]
"""Some examples of a shard at a time, each time with the place after them, as a value that JSON can hold."""

_SEEDED_TOGETHER = 16


@dataclass(frozen=True)
class Seeding:
    """Seeds the user's code by the place in the stream, so that it draws the same whenever that is read."""

    seed: int
    spared: Spared
    key: tuple[int, ...] = ()

    def within(self, *key: int) -> "Seeding":
        return replace(self, key=(*self.key, *key))

    def calls(self, holder: Any) -> Callable[[int, Callable[[], Any]], Any]:
        """Return a function that does numbered pieces of work, with `holder`'s generators seeded too."""
        generators = OwnGenerators([holder], self.spared)

        def call(number: int, work: Callable[[], Any]) -> Any:
            seeds.seed_globals(self.seed, "read shards", *self.key, number)
            with generators.seeded(self.seed, "read shards", *self.key, number):
                return work()

        return call

    def items(self, holder: Any, make: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        """Give the items of `make()`. A few are taken at a time, since seeding costs more than most."""
        call = self.calls(holder)
        items = call(0, lambda: iter(make()))
        for number in count(1):
            yield from (taken := call(number, lambda: list(islice(items, _SEEDED_TOGETHER))))
            if len(taken) < _SEEDED_TOGETHER:
                return


class Share(NamedTuple):
    """One reader's part of one epoch."""

    epoch: int
    reader: int
    readers: int


class Reader(NamedTuple):
    """A share's examples. Once one has been taken, `mark()` says where the next is."""

    rows: Iterator[Any]
    mark: Callable[[], str]


class Sharded(ABC):
    """A stream whose shards can be read apart."""

    shards: int
    identity: dict[str, Any]
    """What decides the examples' order, beside the stream's fingerprint."""

    @abstractmethod
    def open(self, share: Share, seeding: Seeding, mark: str | None) -> Reader:
        """Read from a mark on, or from the start."""


class Window(NamedTuple):
    """The chunks that are shuffled together, and the order of their examples. None leaves them in order."""

    chunks: list[Any]
    order: Indices | None


class Windows:
    """Takes chunks in turn from `mixed` open shards, and gathers them into windows of `size` examples."""

    def __init__(
        self,
        open_shard: Callable[[int, Any], Chunks],
        shards: Sequence[int],
        mixed: int,
        size: int,
        seeding: Seeding,
        mark: str | None,
    ) -> None:
        """A `size` of 0 makes each chunk a window, and shuffles nothing."""
        self._open_shard = open_shard
        self._shards = shards
        self._mixed = mixed
        self._size = size
        self._seeding = seeding
        number, begun, places = json.loads(mark or "[0, 0, []]")
        self._number: int = number
        self._begun: int = begun
        self._places: deque[tuple[int, Any]] = deque(places)
        self._chunks: dict[int, Chunks] = {}

    def mark(self) -> str:
        """Say where the next window begins."""
        return json.dumps([self._number, self._begun, list(self._places)])

    def __iter__(self) -> Iterator[Window]:
        while True:
            chunks, rows = [], 0
            while rows < max(1, self._size) and (chunk := self._next_chunk()) is not None:
                chunks.append(chunk)
                rows += len(chunk)
            if not rows:
                return
            self._number += 1
            key = ascii(("window", *self._seeding.key))
            order = permutation(rows, self._seeding.seed, key, self._number) if self._size else None
            yield Window(chunks, order)

    def rows(self, rows_of: Callable[[Window], Sequence[Any]], given: int) -> Iterator[tuple[Any, str, int]]:
        """Give each example with its window's mark, and how many of that window have then been given."""
        mark = self.mark()
        for window in self:
            for number, row in enumerate(islice(rows_of(window), given, None), given + 1):
                yield row, mark, number
            mark, given = self.mark(), 0

    def _next_chunk(self) -> Any:
        while True:
            while len(self._places) < self._mixed and self._begun < len(self._shards):
                self._places.append((self._shards[self._begun], None))
                self._begun += 1
            if not self._places:
                return None
            shard, place = self._places.popleft()
            if shard not in self._chunks:
                self._chunks[shard] = self._open_shard(shard, place)
            for chunk, after in self._chunks[shard]:
                self._places.append((shard, after))
                return chunk
            del self._chunks[shard]


def joined(window: Window) -> list[Any]:
    """Return the examples of a window whose chunks are lists."""
    rows = [row for chunk in window.chunks for row in chunk]
    return rows if window.order is None else [rows[index] for index in window.order.tolist()]


def in_lists(rows: Iterator[Any], size: int) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(rows, size)), [])
