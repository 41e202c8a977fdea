"""Cuts each epoch's order into batches, starting from any position without touching the data."""

import operator
import os
import sys
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xxhash
from torch import Tensor

from onward.data.order import FixedEpochs, Indices, Order, permutation
from onward.data.streams import is_stream
from onward.errors import OnwardError

# Examples are sorted by length within pools of about this many batches: little padding is left, yet
# each epoch gives an example other neighbours.
_POOL_BATCHES = 64
# Positions are turned into examples in blocks, since one NumPy call per batch would show in small steps.
_BLOCK = 32768


class Limits(NamedTuple):
    """The most examples, and the most tokens with padding, that a batch may hold."""

    batch_size: int | None
    max_tokens: int | None


class Batching(NamedTuple):
    """The user's choices of how to batch, not yet checked."""

    batch_size: int | None = None
    max_tokens: int | None = None
    shuffle: bool = True
    drop_last: bool = False
    weights: Any = None
    lengths: Any = None
    epoch_size: int | None = None


@dataclass(frozen=True)
class Position:
    """Where a run stands. With the seed, this is all that is needed to find the next batch."""

    step: int = 0
    epoch: int = 0
    offset: int = 0  # examples of this epoch that are done
    batch_index: int = 0
    examples: int = 0  # examples of all epochs that are done
    grouped_by: Limits | None = None  # the limits that this epoch's examples were grouped by length for

    def after(self, examples: int) -> "Position":
        done = self.offset + examples
        return Position(
            self.step + 1, self.epoch, done, self.batch_index + 1, self.examples + examples, self.grouped_by
        )

    def next_epoch(self) -> "Position":
        return Position(self.step, self.epoch + 1, examples=self.examples)


class Planned(NamedTuple):
    """One step's examples, and the run's position before it."""

    position: Position
    examples: list[int]
    ends_epoch: bool = False


class Plan:
    """Checks the user's batching, and finds the examples of every step of an indexed data set."""

    def __init__(self, dataset: Any, batching: Batching, seed: int) -> None:
        size = size_of(dataset, "The data set")
        batch_size, max_tokens, shuffle, drop_last, weights, lengths, epoch_size = batching
        epoch_size = at_least(1, "epoch_size", epoch_size)
        batch_size, max_tokens = at_least(1, "batch_size", batch_size), at_least(1, "max_tokens", max_tokens)
        shuffle, drop_last = _flag("shuffle", shuffle), _flag("drop_last", drop_last)
        self.limits = Limits(batch_size, max_tokens)
        if batch_size is None and max_tokens is None:
            raise OnwardError("The size of a batch is missing. Give batch_size, or max_tokens with lengths.")
        if max_tokens is not None and (lengths is None or drop_last):
            raise OnwardError("max_tokens needs each example's length (lengths), and excludes drop_last.")

        if hasattr(dataset, "is_drawn_anew") and any(v is not None for v in (lengths, weights, epoch_size)):
            raise OnwardError(
                "A mixture draws other examples in each epoch, so lengths, weights and epoch_size do not "
                "apply. Give mix() its weights and size."
            )

        self._lengths = _per_example("lengths", lengths, size, np.int64)
        weights = _per_example("weights", weights, size, np.float64)
        if weights is not None and not weights.any():
            raise OnwardError("All weights are 0, so no example can be drawn. Make one at least positive.")
        with np.errstate(over="ignore"):
            if weights is not None and np.isinf(weights.sum()):
                raise OnwardError("The weights add up to infinity. Divide them all by the largest.")
        if max_tokens is not None and self._lengths.max() > max_tokens:
            raise OnwardError(
                f"Example {self._lengths.argmax()} has length {self._lengths.max()}, which no batch of "
                f"max_tokens={max_tokens} can hold. Raise max_tokens, or shorten the example."
            )
        passes = Order(size, seed, shuffle, weights)
        self._order = FixedEpochs(passes, epoch_size) if epoch_size else passes
        size = self._order.size
        self.epoch_size = size - size % batch_size if drop_last and batch_size else size
        if not self.epoch_size:
            raise OnwardError(
                f"drop_last leaves nothing of {size} examples at batch_size={batch_size}. Lower batch_size."
            )
        self._grouped = self._lengths is not None and (shuffle or weights is not None)
        self._drop_last = drop_last
        self.identity = {
            "data": fingerprint(dataset),
            **self.limits._asdict(),
            "epoch_size": epoch_size,
            "shuffle": shuffle,
            "drop_last": drop_last,
            "weights": None if weights is None else xxhash.xxh3_64_hexdigest(weights.data),
            "lengths": None if lengths is None else xxhash.xxh3_64_hexdigest(self._lengths.data),
        }

    def steps(self, start: Position, until_epoch: int | None) -> Iterator[Planned]:
        """Yield every step from `start` on, up to the start of `until_epoch` or for ever."""
        position = start
        while until_epoch is None or position.epoch < until_epoch:
            if self._grouped and not position.offset:
                position = replace(position, grouped_by=self.limits)
            for examples in self._batches(position):
                after = position.after(len(examples))
                yield Planned(position, examples, self._is_spent(after.offset))
                position = after
            position = position.next_epoch()

    def last_step(self, start: Position, epochs: int | None, steps: int | None) -> int:
        """Return the step at which a run ends that now stands at `start`."""
        room = sys.maxsize if steps is None else max(0, steps - start.step)
        if epochs is None:
            return start.step + room
        if not self.limits.max_tokens and not (self._grouped and start.offset):
            return start.step + min(room, self.even_steps(start, epochs))
        return start.step + sum(1 for _ in islice(self.steps(start, epochs), room))

    def even_steps(self, start: Position, epochs: int) -> int:
        """Count the steps that are left, if each batch but an epoch's last has `batch_size` examples."""
        batch_size, rest = self.limits.batch_size, max(0, self._order.size - start.offset)
        assert batch_size is not None
        this_epoch = rest // batch_size if self._drop_last else -(-rest // batch_size)
        later = (epochs - start.epoch - 1) * -(-self.epoch_size // batch_size)
        return this_epoch + later if start.epoch < epochs else 0

    def steps_to_see(self, examples: int) -> int:
        """Count the steps that it takes from the start to get through `examples` examples."""
        epochs = examples // self.epoch_size
        start = Position(self.last_step(Position(), epochs, None), epochs, examples=epochs * self.epoch_size)
        return next(p.position.step for p in self.steps(start, None) if p.position.examples >= examples)

    def position_at(self, step: int) -> Position:
        start = Position()
        if not self.limits.max_tokens:  # all epochs then have as many steps
            epochs, rest = divmod(step, self.last_step(start, 1, None))
            start = Position(step - rest, epochs, examples=epochs * self.epoch_size)
        return next(islice(self.steps(start, None), step - start.step, None)).position

    def _is_spent(self, offset: int) -> bool:
        smallest = self.limits.batch_size if self._drop_last and self.limits.batch_size else 1
        return offset + smallest > self._order.size

    def _batches(self, position: Position) -> Iterator[list[int]]:
        epoch, offset = position.epoch, position.offset
        if self._lengths is None:
            yield from self._even_batches(epoch, offset)
            return
        if not self._grouped:
            batches = self._cut(self._order.take(epoch, offset, self._order.size), self.limits)
        else:
            batches = self._grouped_batches(epoch, offset, position.grouped_by or self.limits)
        yield from (b.tolist() for b in batches if not self._drop_last or len(b) == self.limits.batch_size)

    def _even_batches(self, epoch: int, offset: int) -> Iterator[list[int]]:
        batch_size = self.limits.batch_size
        assert batch_size is not None
        while not self._is_spent(offset):
            stop = min(offset + batch_size * max(1, _BLOCK // batch_size), self._order.size)
            block = self._order.take(epoch, offset, stop).tolist()
            for start in range(0, len(block), batch_size):
                if not self._is_spent(offset + start):
                    yield block[start : start + batch_size]
            offset = stop

    def _grouped_batches(self, epoch: int, offset: int, grouped_by: Limits) -> list[Indices]:
        examples = self._order.take(epoch, 0, self._order.size)
        per_batch = grouped_by.batch_size or len(examples)
        if grouped_by.max_tokens:
            typical_length = max(1, int(self._lengths.sum()) // len(self._lengths))
            per_batch = min(per_batch, max(1, grouped_by.max_tokens // typical_length))
        # What drop_last drops is set apart first. Otherwise it would always be a pool's longest.
        whole = len(examples) - len(examples) % per_batch if self._drop_last else len(examples)
        batches = []
        for start in range(0, whole, per_batch * _POOL_BATCHES):
            pool = examples[start : min(start + per_batch * _POOL_BATCHES, whole)]
            batches += self._cut(pool[np.argsort(self._lengths[pool], kind="stable")], grouped_by)
        batches = [batches[i] for i in permutation(len(batches), self._order.seed, "batches", epoch)]

        starts = np.cumsum([0, *map(len, batches)])
        done = int(np.searchsorted(starts, offset, side="right")) - 1
        if grouped_by == self.limits and offset == starts[done]:
            return batches[done:]
        if grouped_by == self.limits and done < len(batches) and not self._drop_last:
            # The limits were changed and changed back. A later seek will find the first batches again.
            return [batches[done][offset - starts[done] :], *batches[done + 1 :]]
        # The limits changed in mid-epoch. Keeping the order means that no example is lost or repeated.
        return self._cut(np.concatenate([*batches, examples[whole:]])[offset:], self.limits)

    def _cut(self, examples: Indices, limits: Limits) -> list[Indices]:
        """Fill each batch while its examples times its longest length stay within the limits."""
        lengths = np.maximum(self._lengths[examples], 1)
        batches, start = [], 0
        while start < len(examples):
            size = limits.batch_size or len(examples)
            if limits.max_tokens:
                window = lengths[start : start + min(size, limits.max_tokens // int(lengths[start]))]
                padded = np.maximum.accumulate(window) * np.arange(1, len(window) + 1)
                size = max(1, int(np.searchsorted(padded, limits.max_tokens, side="right")))
            batches.append(examples[start : start + size])
            start += size
        return batches


def fingerprint(dataset: Any) -> str:
    known_by = getattr(dataset, "fingerprint", None)
    if callable(known_by):
        known_by = known_by()
    if known_by is not None:
        return str(known_by)
    if is_stream(dataset):
        return f"a stream, {type(dataset).__name__}"
    return f"{len(dataset)} examples" if isinstance(dataset, Sized) else type(dataset).__name__


def rows_of(dataset: Any, indices: list[int]) -> Any:
    fetch_many = getattr(dataset, "__getitems__", None)
    return fetch_many(indices) if fetch_many else [dataset[index] for index in indices]


def at_least(least: int, name: str, value: int | None) -> int | None:
    """Check an optional whole number from the user, and return it."""
    if value is None:
        return None
    with suppress(TypeError):
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    raise OnwardError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def size_of(dataset: Any, what: str) -> int:
    if isinstance(dataset, str | os.PathLike):
        raise OnwardError(
            f"{what} is the name {str(dataset)!r}. Read the file into a Dataset or a list first."
        )
    if isinstance(dataset, Mapping) and isinstance(key := next(iter(dataset), None), str):
        raise OnwardError(f"{what} has the key {key!r}, but must be indexed by number. Pass one part of it.")
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        cure = "Pass its .dataset instead." if hasattr(dataset, "dataset") else "Wrap it in a Dataset."
        raise OnwardError(
            f"{what} must have a length and an index or be a stream, unlike {type(dataset).__name__}. {cure}"
        )
    if not len(dataset):
        raise OnwardError(f"{what} is empty. Give it one example at least.")
    return len(dataset)


def _flag(name: str, value: Any) -> bool:
    if value not in (None, False, True):
        raise OnwardError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _per_example(name: str, values: Any, size: int, dtype: type) -> Any:
    if values is None:
        return None
    try:
        array = np.asarray(
            values.detach().cpu().double() if isinstance(values, Tensor) else values, np.float64
        )
    except (TypeError, ValueError):
        raise OnwardError(f"{name} must be a list or an array with one number for each example.") from None
    if array.shape != (size,):
        raise OnwardError(
            f"{name} has shape {array.shape}, but needs one number for each of {size} examples."
        )
    with np.errstate(invalid="ignore"):
        converted: Any = array.astype(dtype, order="C")
    if len(bad := np.flatnonzero(~np.isfinite(array) | (array < 0) | (converted != array))):
        kind = "a whole number" if dtype is np.int64 else "finite"
        raise OnwardError(f"{name}[{bad[0]}] is {array[bad[0]]:g}. Each must be {kind}, and 0 or more.")
    return converted
