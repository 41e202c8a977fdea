"""Steps from a user's `DataLoader`: its sampler chooses the examples, and Onward loads them."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice, pairwise, tee
from typing import Any, NamedTuple

import numpy as np
import xxhash

from onward.data.loading import Loader, Request
from onward.data.plan import Planned, Position, fingerprint
from onward.data.samplers import Keys, Sampler
from onward.data.users_loader import UsersLoader
from onward.distributed.slices import Sliced
from onward.errors import OnwardError
from onward.run.batch_sources import BatchSource, Slicing, Steps, Unshared, Upcoming
from onward.seeds import Moment

_MOST_STORED_KEYS = 2**25


class _Step(NamedTuple):
    """One step, with the loader's batches that it is made of."""

    planned: Planned
    batches: list[Keys]


class LoaderSource(BatchSource):
    """Gives a loader's batches, or lists of `accumulate` of them.

    An epoch's keys are drawn as it begins. A sampler that may change as it draws, or read what training
    changes, could not draw them again, so its keys are stored with each checkpoint.
    """

    draws_ahead = True

    def __init__(
        self, users: UsersLoader, sampler: Sampler, loader: Loader, slicing: Slicing, accumulate: int | None
    ) -> None:
        self._users = users
        self._sampler = sampler
        self._loader = loader
        self._slicing = slicing
        self._accumulate = accumulate
        self._copies = slicing.group.size if isinstance(slicing, Unshared) else 1
        self.identity = {"data": fingerprint(loader.dataset), **sampler.identity, "accumulate": accumulate}
        self._cut = [self._copies, self.identity["batch_size"], accumulate]
        self._stored: dict[str, Any] | None = None
        self.place = self
        self.loads_in_workers = loader.workers > 0

    def resume(self, state: dict[str, Any] | None) -> None:
        self._stored = state if state and "epoch" in state else None

    def state(self) -> dict[str, Any] | None:
        return self._stored

    def steps_per_epoch(self) -> int | None:
        length = self._sampler.length
        return None if length is None else -(-length // (self._accumulate or 1))

    def likely_last_step(self, start: Position, epochs: int | None, steps: int | None) -> int | None:
        if epochs is None or (length := self.steps_per_epoch()) is None:
            return None
        by_epochs = start.step - start.batch_index + (epochs - start.epoch) * length
        return by_epochs if steps is None else min(steps, by_epochs)

    def steps(self, start: Position, until_epoch: int | None, until_step: int | None) -> Steps:
        position = start
        while (until_epoch is None or position.epoch < until_epoch) and (
            until_step is None or position.step < until_step
        ):
            room = None if until_step is None else until_step - position.step
            steps, ahead = tee(islice(self._epoch(position), room))
            is_over = True
            try:
                with self._users.in_use(), closing(self._loader.load(map(self._request, ahead))) as loaded:
                    for step in steps:
                        yield Upcoming(step.planned.position, partial(self._next, step, loaded))
                        position = step.planned.position.after(len(step.planned.examples))
                        is_over = step.planned.ends_epoch
            except GeneratorExit:
                self._stored = None
                raise
            if is_over:
                position, self._stored = position.next_epoch(), None

    def _epoch(self, start: Position) -> Iterator[_Step]:
        """Draw now, and give the steps that are left."""
        stored = self._stored if self._stored and self._stored["epoch"] == start.epoch else None
        is_cut_alike = stored is None or stored["cut"] == self._cut
        if stored and is_cut_alike and "keys" in stored:
            batches = (each.tolist() for each in np.split(stored["keys"], stored["ends"][:-1]))
        else:
            batches = self._draw(start.epoch)
        groups = iter(lambda: list(islice(batches, self._accumulate or 1)), [])
        if is_cut_alike:
            return self._planned(start, islice(groups, start.batch_index, None))
        done = 0
        while done < start.offset and (group := next(groups, None)):
            done += self._copies * sum(map(len, group))
        return self._planned(start, groups)

    def _planned(self, position: Position, groups: Iterator[list[Keys]]) -> Iterator[_Step]:
        for group, following in pairwise(chain(groups, [[]])):
            examples = list(chain.from_iterable(group)) * self._copies
            yield _Step(Planned(position, examples, ends_epoch=not following), group)
            position = position.after(len(examples))

    def _draw(self, epoch: int) -> Any:
        group, blocks = self._slicing.group, self._sampler.blocks(epoch)
        first = next(blocks)
        digests = group.share("the sampler", _digest(first) if group.size > 1 else None)
        if self._copies > 1 and len(set(digests)) == 1:  # a shuffle that knows nothing of the other ranks
            blocks = self._sampler.blocks(epoch, group.rank)
            first = next(blocks)
        elif self._copies == 1 and len(set(digests)) > 1:
            raise OnwardError(
                "The loader's sampler gives each process other examples, and run.steps() shares out each "
                "batch itself. Give all the same sampler, or use run.batches() with DistributedDataParallel."
            )
        if not first:
            raise OnwardError(
                f"The DataLoader gives no batch in epoch {epoch}. Check its data set, sampler and drop_last."
            )
        self._stored = {"epoch": epoch, "cut": self._cut}
        if not self._sampler.is_pure and len(first) < self._sampler.block:
            self._stored |= _as_arrays(first)
        return chain(first, chain.from_iterable(blocks))

    def _request(self, step: _Step) -> Request:
        at, slicing = step.planned.position, self._slicing
        if isinstance(slicing, Unshared):
            parts = dict(enumerate(step.batches, slicing.group.rank * (self._accumulate or 1)))
        else:
            slices = slicing.cut(step.planned.examples)
            parts = {index: slices[index] for index in slicing.own(len(slices))}
        return Request("load", at.step, Moment(at.step, at.epoch), parts)

    def _next(self, step: _Step, loaded: Iterator[dict[int, Any]]) -> tuple[Planned, Sliced]:
        planned = step.planned
        parts = {index: self._users.delivered(b, planned.ends_epoch) for index, b in next(loaded).items()}
        if self._accumulate:
            parts = {self._slicing.group.rank: list(parts.values())}
        own = planned.examples[: len(planned.examples) // self._copies]
        return planned, Sliced(self._slicing.cut(own), parts)


def _digest(batches: list[Keys]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(batches).encode())


def _as_arrays(batches: list[Keys]) -> dict[str, Any]:
    """Give nothing for keys that are not whole numbers, or too many. A resume draws those again."""
    keys = list(chain.from_iterable(batches))
    if len(keys) > _MOST_STORED_KEYS or set(map(type, keys)) != {int}:
        return {}
    return {"keys": np.array(keys), "ends": np.cumsum(list(map(len, batches)))}
