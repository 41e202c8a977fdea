"""Steps from a stream. Each process collates its own slices of the examples that its `Rows` have read."""

import math
from collections.abc import Sized
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from onward import seeds
from onward.checkpoint.tracked import Place
from onward.data.loading import Loader, Request
from onward.data.mixtures import StreamMixture
from onward.data.plan import Batching, Planned, Position, at_least, fingerprint
from onward.data.users_loader import UsersLoader
from onward.distributed.slices import Sliced
from onward.errors import OnwardError
from onward.run.batch_sources import BatchSource, Slicing, Steps, Upcoming
from onward.run.stream_rows import Portion, Read, Rows, Until, WholeRows


class StreamSource(BatchSource):
    """Reads batches from an iterable data set."""

    def __init__(
        self,
        stream: Any,
        rows: Rows,
        portion: Portion,
        slicing: Slicing,
        loader: Loader,
        users: UsersLoader | None = None,
        accumulate: int | None = None,
    ) -> None:
        """`users` is the loader that the stream has come in, whose batches `accumulate` gathers."""
        self._stream = stream
        self._rows = rows
        self._portion = portion
        self._slicing = slicing
        self._loader = loader
        self._users = users
        self._accumulate = accumulate
        self._position = Position()
        self._handed_out: Read | None = None
        self.place: Place = rows.cursor if isinstance(rows, WholeRows) else rows
        mixture = stream if isinstance(stream, StreamMixture) else None
        self._is_endless = mixture is not None and mixture.size is None
        self.identity = {
            "data": fingerprint(stream),
            "batch_size": portion.batch_size,
            "drop_last": portion.drop_last,
            # Apart from the data, so that each data set keeps its place when new weights are accepted.
            "weights": mixture and mixture.proportions,
            **({"accumulate": accumulate} if users else {}),
        }

    def steps(self, start: Position, until_epoch: int | None, until_step: int | None) -> Steps:
        if self._is_endless and until_step is None:
            raise OnwardError(
                "A mixture with a stream never ends. Give the run steps=, or give mix() a size."
            )
        self._position, until = start, Until(until_epoch, until_step)
        with self._users.in_use() if self._users else nullcontext(), self._rows.reading(start, until):
            while until.has_room(self._position):
                try:
                    yield Upcoming(self._position, self._read)
                finally:  # a step that ends in `break` counts too
                    if read := self._handed_out:
                        self._rows.settle(read)
                    self._handed_out = None

    def length(self, start: Position, epochs: int | None, steps: int | None) -> int | None:
        if epochs is None or not isinstance(self._stream, Sized):
            return super().length(start, epochs, steps)
        rounded = math.floor if self._portion.drop_last else math.ceil
        batches = rounded(len(self._stream) / self._portion.batch_size)
        by_epochs = (epochs - start.epoch) * -(-batches // (self._accumulate or 1))
        return by_epochs if steps is None else min(steps - start.step, by_epochs)

    def _read(self) -> tuple[Planned, Sliced] | None:
        position = self._position
        seeds.set_now(seeds.Moment(position.step, position.epoch))
        read = self._rows.read(position)
        if not (self._portion.kept(read.total) or position.offset):
            raise OnwardError(
                f"drop_last leaves nothing of a stream of {read.total} examples. Lower batch_size."
                if read.total
                else f"The stream {type(self._stream).__name__} is empty. Check its source."
            )
        loaded = self._collated(position, read) if self._portion.kept(read.total) else None
        self._position, self._handed_out = self._portion.after(position, read.total), read._replace(rows={})
        return loaded

    def _collated(self, position: Position, read: Read) -> tuple[Planned, Sliced]:
        (size, batch_size, _), whole = self._portion, self._portion.kept(read.total)
        examples, is_last = list(range(position.offset, position.offset + whole)), read.total < size
        slices, rank = self._slicing.cut(examples), self._slicing.group.rank
        parts = {index: slices[index] for index in self._slicing.own(len(slices))}
        if self._accumulate:
            cut = (examples[at : at + batch_size] for at in range(0, whole, batch_size))
            parts = dict(enumerate(cut, rank * self._accumulate))
        loader = replace(self._loader, dataset={position.offset + n: row for n, row in read.rows.items()})
        moment = seeds.Moment(position.step, position.epoch)
        (batches,) = loader.load([Request("load", position.step, moment, parts)])
        if self._users:
            batches = {index: self._users.delivered(batch, is_last) for index, batch in batches.items()}
        batches = {rank: list(batches.values())} if self._accumulate else batches
        return Planned(position, examples, is_last), Sliced(slices, batches)


def portion_of(batching: Batching, accumulate: int | None) -> Portion:
    batch_size = stream_batch_size(batching)
    if batching.drop_last not in (None, False, True):
        raise OnwardError(f"drop_last must be True or False, not {batching.drop_last!r}.")
    return Portion(batch_size * (accumulate or 1), batch_size, bool(batching.drop_last))


def stream_batch_size(batching: Batching) -> int:
    if any(value is not None for value in (batching.max_tokens, batching.lengths, batching.weights)):
        raise OnwardError(
            "A stream gives its examples in its own order, so max_tokens, lengths and weights do not apply. "
            "Pack or group inside the stream, and weigh several with onward.mix()."
        )
    if (batch_size := at_least(1, "batch_size", batching.batch_size)) is None:
        raise OnwardError("The size of a batch is missing. Give batch_size.")
    return batch_size
