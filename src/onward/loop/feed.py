"""What each step is handed: its examples, cut into slices and loaded."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count, islice, tee
from typing import Any

from onward.data.loading import Collate, Loader, Request
from onward.data.plan import Batching, Plan, Planned, Position, at_least
from onward.parallel.slices import cut_into_slices
from onward.seeds import Moment


class Feed:
    def __init__(
        self, dataset: Any, batching: Batching, seed: int, slices: int, collate: Collate | None, workers: int
    ) -> None:
        self.dataset = dataset
        self.has_data = dataset is not None
        self._slices = slices
        self._plan = Plan(dataset, batching, seed) if self.has_data else None
        self._loader = Loader(dataset, collate, seed, at_least(0, "workers", workers) or 0)
        self.identity = {"slices": slices, **(self._plan.identity if self._plan else {"data": None})}

    def cut(self, planned: Planned) -> list[list[int]]:
        if self._plan is None:
            return [[index] for index in range(self._slices)]
        return cut_into_slices(planned.examples, self._slices)

    @contextmanager
    def steps(
        self, start: Position, until_epoch: int | None, until_step: int | None
    ) -> Iterator[tuple[Iterator[Planned], Iterator[dict[int, Any]]]]:
        """The planned steps and, beside them, their batches by slice. Nothing is read until asked for."""
        plan = self._plan.steps(start, until_epoch) if self._plan else _without_data(start)
        if until_step is not None:
            plan = islice(plan, max(0, until_step - start.step))
        plan, ahead = tee(plan)
        if self._plan is None:
            yield plan, (dict.fromkeys(range(self._slices), step.position.step) for step in ahead)
        else:
            with closing(self._loader.load(map(self._request, ahead))) as loaded:
                yield plan, loaded

    def _request(self, planned: Planned) -> Request:
        step, epoch = planned.position.step, planned.position.epoch
        return Request("load", step, Moment(step, epoch), dict(enumerate(self.cut(planned))))


def _without_data(start: Position) -> Iterator[Planned]:
    return (Planned(Position(step, batch_index=step), []) for step in count(start.step))
