"""Steps from a stream. Every process reads the whole batch and collates its own slices of it.

Nothing is read ahead, so at a boundary the stream's state is the run's, and is asked for only by a save.
"""

import math
import warnings
from collections.abc import Sized
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from onward import seeds
from onward.data.loading import Collate, Loader, Request, one_thread
from onward.data.mixtures import StreamMixture
from onward.data.own_generators import OwnGenerators, Spared
from onward.data.plan import Batching, Planned, Position, at_least, fingerprint
from onward.data.streams import Cursor
from onward.data.users_loader import UsersLoader
from onward.distributed.slices import Sliced
from onward.errors import OnwardError, OnwardWarning
from onward.run.batch_sources import BatchSource, Slicing, Steps, Unshared, Upcoming


class StreamSource(BatchSource):
    """Reads batches from an iterable data set."""

    def __init__(
        self,
        stream: Any,
        batching: Batching,
        seed: int,
        slicing: Slicing,
        collate: Collate | None,
        workers: int,
        spared: Spared,
        users: UsersLoader | None = None,
        accumulate: int | None = None,
    ) -> None:
        """`users` is the loader that the stream has come in, whose batches `accumulate` gathers."""
        self._users = users
        self._accumulate = accumulate
        self._batch_size = stream_batch_size(batching)
        if batching.drop_last not in (None, False, True):
            raise OnwardError(f"drop_last must be True or False, not {batching.drop_last!r}.")
        self._drop_last = bool(batching.drop_last)
        self._slicing = slicing
        self._loader = Loader(None, collate, seed, 0, generators=OwnGenerators([collate], spared))
        self._position = Position()
        self.place = self.cursor = Cursor(stream, seed=seed, is_shared=not isinstance(slicing, Unshared))
        self.cursor.seed_own_generators(spared)
        mixture = stream if isinstance(stream, StreamMixture) else None
        self._is_endless = mixture is not None and mixture.size is None
        self.identity = {
            "data": fingerprint(stream),
            "batch_size": self._batch_size,
            "drop_last": self._drop_last,
            # Apart from the data, so that each data set keeps its place when new weights are accepted.
            "weights": mixture and mixture.proportions,
            **({"accumulate": accumulate} if users else {}),
        }
        self._stream = stream
        if at_least(0, "workers", workers):
            message = "A stream is read in the training process, so `workers` has no effect on it."
            warnings.warn(message, OnwardWarning, stacklevel=1)

    def steps(self, start: Position, until_epoch: int | None, until_step: int | None) -> Steps:
        if self._is_endless and until_step is None:
            raise OnwardError(
                "A mixture with a stream never ends. Give the run steps=, or give mix() a size."
            )
        self._position = start
        with self._users.in_use() if self._users else nullcontext():
            while (until_epoch is None or self._position.epoch < until_epoch) and (
                until_step is None or self._position.step < until_step
            ):
                try:
                    yield Upcoming(self._position, self._read)
                except GeneratorExit:
                    self.cursor.break_off()
                    raise

    def length(self, start: Position, epochs: int | None, steps: int | None) -> int | None:
        if epochs is None or not isinstance(self._stream, Sized):
            return super().length(start, epochs, steps)
        batches = (math.floor if self._drop_last else math.ceil)(len(self._stream) / self._batch_size)
        by_epochs = (epochs - start.epoch) * -(-batches // (self._accumulate or 1))
        return by_epochs if steps is None else min(steps - start.step, by_epochs)

    def _read(self) -> tuple[Planned, Sliced] | None:
        position = self._position
        moment = seeds.Moment(position.step, position.epoch)
        seeds.set_now(moment)
        size = self._batch_size * (self._accumulate or 1)
        with one_thread():
            rows = self.cursor.read(position.epoch, position.offset, size)
        is_last, whole = len(rows) < size, len(rows) - len(rows) % self._batch_size * self._drop_last
        if not whole:
            if not position.offset:
                raise OnwardError(
                    f"drop_last leaves nothing of a stream of {len(rows)} examples. Lower batch_size."
                )
            self._position = position.next_epoch()
            return None
        self._position = position.after(whole).next_epoch() if is_last else position.after(whole)

        examples = list(range(position.offset, position.offset + whole))
        slices, rank = self._slicing.cut(examples), self._slicing.group.rank
        parts = {index: slices[index] for index in self._slicing.own(len(slices))}
        if self._accumulate:
            cut = (examples[at : at + self._batch_size] for at in range(0, whole, self._batch_size))
            parts = dict(enumerate(cut, rank * self._accumulate))
        loader = replace(self._loader, dataset=dict(zip(examples, rows, strict=False)))
        (batches,) = loader.load([Request("load", position.step, moment, parts)])
        if self._users:
            batches = {index: self._users.delivered(batch, is_last) for index, batch in batches.items()}
        batches = {rank: list(batches.values())} if self._accumulate else batches
        return Planned(position, examples, is_last), Sliced(slices, batches)


def stream_batch_size(batching: Batching) -> int:
    if any(value is not None for value in (batching.max_tokens, batching.lengths, batching.weights)):
        raise OnwardError(
            "A stream gives its examples in its own order, so max_tokens, lengths and weights do not apply. "
            "Pack or group inside the stream, and weigh several with onward.mix()."
        )
    if (batch_size := at_least(1, "batch_size", batching.batch_size)) is None:
        raise OnwardError("The size of a batch is missing. Give batch_size.")
    return batch_size
