"""Where a stream's steps get their examples, and the two ways in which each process reads a whole stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

from onward import seeds
from onward.data.loading import Marks, one_thread
from onward.data.plan import Position
from onward.data.read_ahead import reading_ahead
from onward.data.streams import Cursor


class Portion(NamedTuple):
    """How many examples a step asks for: one batch, or several that are accumulated."""

    size: int
    batch_size: int
    drop_last: bool

    def kept(self, count: int) -> int:
        return count - count % self.batch_size * self.drop_last

    def after(self, position: Position, count: int) -> Position:
        """Return the position after a read that gave `count` examples."""
        position = position.after(self.kept(count)) if self.kept(count) else position
        return position.next_epoch() if count < self.size else position


class Until(NamedTuple):
    """Where a loop ends."""

    epoch: int | None
    step: int | None

    def has_room(self, position: Position) -> bool:
        is_in_epochs = self.epoch is None or position.epoch < self.epoch
        return is_in_epochs and (self.step is None or position.step < self.step)


class Ahead(NamedTuple):
    """How many workers may read ahead, and what they must not change."""

    workers: int
    marks: Marks


class Read(NamedTuple):
    """One step's examples. If they are fewer than its portion, the epoch has ended."""

    total: int
    rows: dict[int, Any]
    """By their number in the step. Those of other processes may be left out."""
    state: dict[str, Any] | None = None
    """What a checkpoint is to hold once the step is done."""


class Rows(ABC):
    """Reads the examples of one step after another."""

    _state: dict[str, Any] | None = None

    @abstractmethod
    def reading(self, start: Position, until: Until) -> AbstractContextManager[None]:
        """Enclose a loop's reads."""

    @abstractmethod
    def read(self, position: Position) -> Read: ...

    def settle(self, read: Read) -> None:
        """Count a step's examples as used. Until then, a save after a failure holds the place before it."""
        self._state = read.state

    def resume(self, state: dict[str, Any] | None) -> None:
        self._state = state

    def state(self) -> dict[str, Any] | None:
        return self._state


@dataclass
class WholeRows(Rows):
    """Reads when a step asks, so at a boundary the stream's state is the run's, and only a save takes it."""

    cursor: Cursor
    portion: Portion

    @contextmanager
    def reading(self, start: Position, until: Until) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            self.cursor.break_off()
            raise

    def read(self, position: Position) -> Read:
        seeds.set_now(seeds.Moment(position.step, position.epoch))
        with one_thread():
            rows = self.cursor.read(position.epoch, position.offset, self.portion.size)
        return Read(len(rows), dict(enumerate(rows)))


class WholeRowsAhead(Rows):
    """Makes the same reads in a worker, which sends the stream's state with each step's examples."""

    def __init__(self, whole: WholeRows, marks: Marks) -> None:
        self._whole = whole
        self._marks = marks
        self._running = ExitStack()
        self._reads: Iterator[Read] | None = None

    def resume(self, state: dict[str, Any] | None) -> None:
        self._whole.cursor.resume(state)

    def state(self) -> dict[str, Any] | None:
        return self._state or self._whole.cursor.state()

    @contextmanager
    def reading(self, start: Position, until: Until) -> Iterator[None]:
        self._until, is_broken_off = until, True
        try:
            with self._running:
                yield
            is_broken_off = False
        finally:
            if self._state:  # the next epoch or loop starts from this process's stream, which was never read
                self._whole.cursor.catch_up(self._state, is_broken_off)
            if self._state and is_broken_off:
                self._state.pop("iterator", None)

    def read(self, position: Position) -> Read:
        if self._reads is None:
            reads = _Reads(self._whole, position, self._until)
            self._reads = self._running.enter_context(reading_ahead(reads, repeat(0), self._marks))
        return next(self._reads)


@dataclass
class _Reads:
    whole: WholeRows
    position: Position
    until: Until

    def __call__(self, _: int) -> Read | None:
        if not self.until.has_room(self.position):
            return None
        read = self.whole.read(self.position)
        self.position = self.whole.portion.after(self.position, read.total)
        return read._replace(state=self.whole.cursor.state())
