"""Mixes several data sets in fixed proportions. Each is read whole before any of it repeats.

Which example comes when is part of the run folder's format: tests pin it.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate
from numbers import Real
from typing import Any

import numpy as np
import xxhash

from onward import seeds
from onward.data.order import Order
from onward.data.own_generators import Spared
from onward.data.plan import at_least, fingerprint, rows_of, size_of
from onward.data.streams import Cursor, is_stream
from onward.errors import OnwardError

# Draws are turned into indices in blocks, since a NumPy call for each would cost more than most examples.
_BLOCK = 1024


def mix(datasets: Sequence[Any], weights: Sequence[float], size: int | None = None) -> Any:
    """Return training data that draws on `datasets` in proportion to `weights`.

    An epoch has `size` examples, by default as many as all have together. If any is a stream, so is the
    mixture, and without a size it never ends.
    """
    if not (isinstance(datasets, list | tuple) and datasets):
        raise OnwardError("mix() takes a list of one or more data sets, and a list of their weights.")
    numbers = weights.tolist() if hasattr(weights, "tolist") else weights
    is_one_each = isinstance(numbers, list | tuple) and len(numbers) == len(datasets)
    if not (is_one_each and all(isinstance(w, Real) and 0 < float(w) < math.inf for w in numbers)):
        raise OnwardError(
            f"mix() takes a positive weight for each of its {len(datasets)} data sets, not {weights!r}."
        )
    streams = [id(dataset) for dataset in datasets if is_stream(dataset)]
    if len(set(streams)) < len(streams):
        raise OnwardError("mix() was given the same stream twice. Give it once, with the weights added.")
    exact = [Fraction(float(weight)) for weight in numbers]
    # Rounded, so that 1:2 and 0.1:0.2 are the same mixture.
    shares = [float(f"{float(weight / sum(exact)):.12g}") for weight in exact]
    return (StreamMixture if streams else IndexedMixture)(datasets, shares, at_least(1, "size", size), ())


class _Mixture:
    """Holds a mixture's data sets and their shares, and shuffles each indexed one with its own seed."""

    def __init__(
        self, datasets: Sequence[Any], shares: list[float], size: int | None, key: tuple[int, ...]
    ) -> None:
        self.size = size
        """The `size` given to `mix`, or None."""
        self.proportions = ":".join(f"{share:.12g}" for share in shares)
        """The shares as text, such as "0.25:0.75", which is how a run stores them."""
        self.shares = shares
        self._key = key
        # A mixture inside is built again with a key of its own, so that no two data sets share a seed.
        self.datasets: list[Any] = [
            type(part)(part.datasets, part.shares, part.size, (*key, number))
            if isinstance(part, _Mixture)
            else part
            for number, part in enumerate(datasets)
        ]
        self._sizes = {
            number: size_of(dataset, f"Data set {number} of the mixture")
            for number, dataset in enumerate(datasets)
            if not is_stream(dataset)
        }
        parts = [(fingerprint(d), d.proportions if isinstance(d, _Mixture) else None) for d in datasets]
        self.fingerprint = f"mixture {xxhash.xxh3_64_hexdigest(ascii(parts).encode())}"

    def _order(self, number: int) -> Order:
        key: tuple[int | str, ...] = (seeds.current_seed(), "mixture", *self._key, number)
        return Order(self._sizes[number], int.from_bytes(seeds.entropy(key, 8), "little"), True, None)

    def _fetch(self, number: int, passes: int, indices: list[int]) -> list[Any]:
        dataset = self.datasets[number]
        if isinstance(dataset, IndexedMixture):  # whose epochs are this mixture's passes through it
            return dataset.rows_in_epoch(passes, indices)
        return list(rows_of(dataset, indices))


class IndexedMixture(_Mixture):
    """Mixes indexed data sets. Each gets a range of the indices, which the run's shuffle then mixes."""

    is_drawn_anew = True  # an index means another example in each epoch

    def __init__(
        self, datasets: Sequence[Any], shares: list[float], size: int | None, key: tuple[int, ...]
    ) -> None:
        super().__init__(datasets, shares, size, key)
        size = size or sum(self._sizes.values())
        sums = list(accumulate(map(Fraction, shares), initial=Fraction()))
        self._starts = [round(size * part / sums[-1]) for part in sums]
        if len(set(self._starts)) < len(self._starts):
            raise OnwardError(f"An epoch of {size} examples has no room for the smallest weight. Raise size.")
        self.fingerprint += f" of {size} at {self.proportions}"

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return self.rows_in_epoch(seeds.now().epoch, indices)

    def rows_in_epoch(self, epoch: int, indices: Sequence[int]) -> list[Any]:
        wanted: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
        for slot, index in enumerate(map(int, indices)):
            if not 0 <= index < self._starts[-1]:
                raise IndexError(index)
            number = bisect_right(self._starts, index) - 1
            start, stop = self._starts[number : number + 2]
            passes, position = divmod(epoch * (stop - start) + index - start, self._sizes[number])
            wanted[number, passes][slot] = position
        rows: dict[int, Any] = {}
        for (number, passes), positions in wanted.items():
            drawn = self._order(number).at(passes, np.array(list(positions.values())))
            rows.update(zip(positions, self._fetch(number, passes, drawn.tolist()), strict=True))
        return [rows[slot] for slot in range(len(rows))]


class StreamMixture(_Mixture):
    """Mixes data sets into a stream, taking each example from the one that is furthest behind its share."""

    def __init__(
        self, datasets: Sequence[Any], shares: list[float], size: int | None, key: tuple[int, ...]
    ) -> None:
        super().__init__(datasets, shares, size, key)
        self.fingerprint += f" of {size}" if size else ""
        self._epoch = self._given = 0  # examples of this epoch
        self._draws = [0] * len(shares)  # since the weights were set
        self._places = [(0, 0)] * len(shares)  # pass and offset
        self._cursors = {
            number: Cursor(dataset, (*key, number))
            for number, dataset in enumerate(self.datasets)
            if number not in self._sizes
        }
        self._blocks: dict[int, tuple[tuple[int, int, int], list[int]]] = {}

    def seed_own_generators(self, spared: Spared) -> list[Any]:
        """Have each stream seed its own, and return the indexed data sets, whose are left to the reader."""
        for cursor in self._cursors.values():
            cursor.seed_own_generators(spared)
        return [self.datasets[number] for number in self._sizes]

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._given = epoch, 0

    def __iter__(self) -> Iterator[Any]:
        while self.size is None or self._given < self.size:
            total = sum(self._draws) + 1
            owed = [total * share - draws for share, draws in zip(self.shares, self._draws, strict=True)]
            number = owed.index(max(owed))
            row = self._streamed(number) if number in self._cursors else self._indexed(number)
            self._draws[number] += 1
            self._given += 1
            yield row
        self._given = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self._epoch,
            "given": self._given,
            "proportions": self.proportions,
            "draws": list(self._draws),
            "places": list(self._places),
            "streams": {number: cursor.state() for number, cursor in self._cursors.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for number, cursor in self._cursors.items():
            if self._places[number] != state["places"][number]:  # or a `break` would cost a search for it
                cursor.resume(state["streams"][number])
        self._epoch, self._given, self._places = state["epoch"], state["given"], list(state["places"])
        # New weights hold from here on. They do not make up for the past.
        is_reweighted = state["proportions"] != self.proportions
        self._draws = [0 if is_reweighted else draws for draws in state["draws"]]

    def _streamed(self, number: int) -> Any:
        passes, offset = self._places[number]
        while not (rows := self._cursors[number].read(passes, offset, 1)):
            passes, offset = passes + 1, 0
        self._places[number] = passes, offset + 1
        return rows[0]

    def _indexed(self, number: int) -> Any:
        passes, offset = self._places[number]
        start = offset - offset % _BLOCK
        label = seeds.current_seed(), passes, start
        if number not in self._blocks or self._blocks[number][0] != label:
            self._blocks[number] = label, self._order(number).take(passes, start, start + _BLOCK).tolist()
        (row,) = self._fetch(number, passes, [self._blocks[number][1][offset - start]])
        self._places[number] = (passes, offset + 1) if offset + 1 < self._sizes[number] else (passes + 1, 0)
        return row
