"""Steps from a stream. Every process reads the whole batch and collates its own slices of it.

Nothing is read ahead, so at a boundary the stream's state is the run's, and is asked for only by a save.
"""

import warnings
from dataclasses import replace
from typing import Any

from onward import seeds
from onward.data.loading import Collate, Loader, Request, one_thread
from onward.data.mixtures import StreamMixture
from onward.data.own_generators import OwnGenerators, Spared
from onward.data.plan import Batching, Planned, Position, at_least, fingerprint
from onward.data.streams import Cursor
from onward.distributed.slices import Sliced
from onward.errors import OnwardError, OnwardWarning
from onward.run.batch_sources import BatchSource, Slicing, Steps, Upcoming


class StreamSource(BatchSource):
    """Reads batches from an iterable data set."""

    cursor: Cursor

    def __init__(
        self,
        stream: Any,
        batching: Batching,
        seed: int,
        slicing: Slicing,
        collate: Collate | None,
        workers: int,
        spared: Spared,
    ) -> None:
        self._batch_size = stream_batch_size(batching)
        if batching.drop_last not in (None, False, True):
            raise OnwardError(f"drop_last must be True or False, not {batching.drop_last!r}.")
        self._drop_last = bool(batching.drop_last)
        self._slicing = slicing
        self._loader = Loader(None, collate, seed, 0, generators=OwnGenerators([collate], spared))
        self._position = Position()
        self.cursor = Cursor(stream, seed=seed)
        self.cursor.seed_own_generators(spared)
        mixture = stream if isinstance(stream, StreamMixture) else None
        self._is_endless = mixture is not None and mixture.size is None
        self.identity = {
            "data": fingerprint(stream),
            "batch_size": self._batch_size,
            "drop_last": self._drop_last,
            # Apart from the data, so that each data set keeps its place when new weights are accepted.
            "weights": mixture and mixture.proportions,
        }
        if at_least(0, "workers", workers):
            message = "A stream is read in the training process, so `workers` has no effect on it."
            warnings.warn(message, OnwardWarning, stacklevel=1)

    def steps(self, start: Position, until_epoch: int | None, until_step: int | None) -> Steps:
        if self._is_endless and until_step is None:
            raise OnwardError(
                "A mixture with a stream never ends. Give the run steps=, or give mix() a size."
            )
        self._position = start
        while (until_epoch is None or self._position.epoch < until_epoch) and (
            until_step is None or self._position.step < until_step
        ):
            try:
                yield Upcoming(self._position, self._read)
            except GeneratorExit:
                self.cursor.break_off()
                raise

    def _read(self) -> tuple[Planned, Sliced] | None:
        position = self._position
        moment = seeds.Moment(position.step, position.epoch)
        seeds.set_now(moment)
        with one_thread():
            rows = self.cursor.read(position.epoch, position.offset, self._batch_size)
        is_last = len(rows) < self._batch_size
        if not rows or (is_last and self._drop_last):
            if not position.offset:
                raise OnwardError(
                    f"drop_last leaves nothing of a stream of {len(rows)} examples. Lower batch_size."
                )
            self._position = position.next_epoch()
            return None
        self._position = position.after(len(rows)).next_epoch() if is_last else position.after(len(rows))

        examples = list(range(position.offset, position.offset + len(rows)))
        slices = self._slicing.cut(examples)
        request = Request(
            "load", position.step, moment, {i: slices[i] for i in self._slicing.own(len(slices))}
        )
        (batches,) = replace(self._loader, dataset=dict(zip(examples, rows, strict=True))).load([request])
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
