"""What each step is handed: its examples, cut into slices, of which this process loads its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, tee
from typing import Any, NamedTuple

from onward.checkpoint.tracked import Place
from onward.data.loading import Loader, Request
from onward.data.plan import Plan, Planned, Position
from onward.distributed.group import Group
from onward.distributed.ordered_sum import cut
from onward.distributed.slices import Sliced
from onward.seeds import Moment

Load = Callable[[], tuple[Planned, Sliced] | None]


class Upcoming(NamedTuple):
    """The next step, whose batch is not loaded yet."""

    position: Position
    load: Load
    """Called after the boundary, since data may read tracked state. None where a stream has just ended."""


Steps = Generator[Upcoming, None, None]


class BatchSource(ABC):
    """Gives the batch at each position."""

    identity: dict[str, Any]
    """What decides the batches."""
    place: Place | None = None
    """Holds the place, where the position alone does not tell it."""
    loads_in_workers = False
    draws_ahead = False
    """Whether the user's code chooses an epoch's examples before its first boundary."""

    @abstractmethod
    def steps(self, start: Position, until_epoch: int | None, until_step: int | None) -> Steps: ...

    def likely_last_step(self, start: Position, epochs: int | None, steps: int | None) -> int | None:
        """None where that is not known, or would take long to find."""
        return None

    def length(self, start: Position, epochs: int | None, steps: int | None) -> int | None:
        """Count the steps from the start of a loop or an epoch to its end. None where that is not known."""
        last = steps if epochs is None else self.likely_last_step(start, epochs, steps)
        return None if last is None else max(0, last - start.step)


@dataclass
class Slicing:
    """Cuts a batch into slices, and says which are this process's."""

    group: Group
    slices: int
    gives_all_work: bool
    """DDP and FSDP wait for every process, so one that has no slice gets a stand-in."""

    def cut(self, examples: list[int]) -> list[list[int]]:
        """A batch with fewer examples than slices gets fewer slices."""
        return [examples[part.start : part.stop] for part in cut(len(examples), self.slices) if part]

    def own(self, slices: int) -> range:
        own = self.group.own_slices(slices)
        return range(1) if self.gives_all_work and not own else own


class Unshared(Slicing):
    """Leaves each process the whole of the batch that its own loader has given it."""

    def __init__(self, group: Group) -> None:
        super().__init__(group, group.size, gives_all_work=True)

    def cut(self, examples: list[int]) -> list[list[int]]:
        return [examples] * self.group.size


class IndexedSource(BatchSource):
    """Loads batches from a data set that has a length, in the order of a plan."""

    def __init__(self, plan: Plan, loader: Loader, slicing: Slicing) -> None:
        self._plan = plan
        self._loader = loader
        self._slicing = slicing
        self.identity = self._plan.identity
        self.loads_in_workers = loader.workers > 0

    def steps(self, start: Position, until_epoch: int | None, until_step: int | None) -> Steps:
        plan = self._plan.steps(start, until_epoch)
        if until_step is not None:
            plan = islice(plan, max(0, until_step - start.step))
        plan, ahead = tee(plan)
        with closing(self._loader.load(map(self._request, ahead))) as loaded:
            for planned in plan:
                yield Upcoming(planned.position, partial(self._next, planned, loaded))

    def likely_last_step(self, start: Position, epochs: int | None, steps: int | None) -> int | None:
        if self._plan.limits.max_tokens or epochs is None:
            return None
        by_epochs = start.step + self._plan.even_steps(start, epochs)
        return by_epochs if steps is None else min(steps, by_epochs)

    def length(self, start: Position, epochs: int | None, steps: int | None) -> int | None:
        return self._plan.last_step(start, epochs, steps) - start.step

    def _request(self, planned: Planned) -> Request:
        step, epoch = planned.position.step, planned.position.epoch
        slices = self._slicing.cut(planned.examples)
        return Request(
            "load", step, Moment(step, epoch), {i: slices[i] for i in self._slicing.own(len(slices))}
        )

    def _next(self, planned: Planned, loaded: Iterator[dict[int, Any]]) -> tuple[Planned, Sliced]:
        return planned, Sliced(self._slicing.cut(planned.examples), next(loaded))


class StepNumbers(BatchSource):
    """For a loop that draws its own data. Each slice is the step's number in the loop."""

    def __init__(self, slicing: Slicing, first_step: int) -> None:
        self._slicing = slicing
        self._first_step = first_step
        self.identity: dict[str, Any] = {"data": None}

    def steps(self, start: Position, until_epoch: int | None, until_step: int | None) -> Steps:
        for step in count(start.step) if until_step is None else range(start.step, until_step):
            position = Position(step, batch_index=step - self._first_step)
            yield Upcoming(position, partial(self._numbers, position))

    def _numbers(self, position: Position) -> tuple[Planned, Sliced]:
        slices = self._slicing.slices
        batches = dict.fromkeys(self._slicing.own(slices), position.batch_index)
        return Planned(position, []), Sliced([[index] for index in range(slices)], batches)
