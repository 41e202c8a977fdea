"""Runs one process's readers of a sharded stream, in this process or in workers.

A reader is read in blocks, each with the mark at which it began. Its place is a mark and a count of the
examples that steps have taken since, so what has been read ahead is never part of it.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from onward import seeds
from onward.data.loading import Marks, one_thread
from onward.data.read_ahead import reading_ahead
from onward.data.shards import Reader, Seeding, Sharded, Share

_BLOCKS_AHEAD = 2  # beside those that a worker has been asked for


class ReaderPlace(NamedTuple):
    """Where a reader's next example is."""

    mark: str | None = None
    taken: int = 0


class _Block(NamedTuple):
    mark: str | None
    rows: list[Any]


@dataclass
class Reading:
    """Gives the next block of each reader that it is asked for. A short block is the reader's last."""

    stream: Sharded
    seeding: Seeding
    epoch_start: seeds.Moment
    readers: int
    block_size: int
    starts: Mapping[int, ReaderPlace]
    """Of this process's readers."""
    _open: dict[int, Reader] = field(default_factory=dict)

    def __call__(self, numbers: list[int]) -> dict[int, _Block]:
        with seeds.cpu_generators_only(), one_thread():
            seeds.set_now(self.epoch_start)  # the step that an example will be in is not known yet
            return {number: self._block(number) for number in numbers}

    def _block(self, number: int) -> _Block:
        mark = self._open[number].mark() if number in self._open else self.starts[number].mark
        if number not in self._open:
            share = Share(self.epoch_start.epoch, number, self.readers)
            self._open[number] = self.stream.open(share, self.seeding, mark)
        return _Block(mark, list(islice(self._open[number].rows, self.block_size)))


class Readers:
    """Hands out the examples of this process's readers."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._blocks = {number: deque[_Block]() for number in reading.starts}
        self._taken = {number: place.taken for number, place in reading.starts.items()}
        self._ended: set[int] = set()
        self._results: dict[int, Iterator[dict[int, _Block]]] = {}

    @contextmanager
    def in_workers(self, workers: int, marks: Marks) -> Iterator[None]:
        """Deal the readers to at most that many workers. With none, they are read when they are needed."""
        with ExitStack() as running:
            for first in range(min(workers, len(self._blocks))):
                numbers = list(self._blocks)[first::workers]
                results = running.enter_context(reading_ahead(self._reading, self._wanted(numbers), marks))
                self._results |= dict.fromkeys(numbers, results)
            yield

    def take(self, number: int, count: int) -> tuple[list[Any], ReaderPlace | None]:
        """Return a reader's next examples and its place after them, which is None if it had too few."""
        rows: list[Any] = []
        blocks = self._blocks[number]
        while True:
            while not blocks and number not in self._ended:
                self._fetch(number)
            if not blocks:
                return rows, None
            (mark, block), taken = blocks[0], self._taken[number]
            rows += (more := block[taken : taken + count - len(rows)])
            if len(rows) == count:
                self._taken[number] = taken + len(more)
                return rows, ReaderPlace(mark, taken + len(more))
            self._taken[number] = max(0, taken - len(block))
            blocks.popleft()

    def _fetch(self, needed: int) -> None:
        fetched = next(self._results[needed]) if self._results else self._reading([needed])
        for number, block in fetched.items():
            self._blocks[number].append(block)
            if len(block.rows) < self._reading.block_size:
                self._ended.add(number)

    def _wanted(self, numbers: list[int]) -> Iterator[list[int]]:
        while True:
            yield [n for n in numbers if n not in self._ended and len(self._blocks[n]) <= _BLOCKS_AHEAD]
