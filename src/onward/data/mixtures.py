"""Several data sets as one, in fixed proportions. Each is gone through whole before any of it repeats."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate
from numbers import Real
from typing import Any

import xxhash

from onward import seeds
from onward.data.order import Order
from onward.data.plan import at_least, fingerprint, size_of
from onward.data.streams import Cursor, is_stream
from onward.errors import OnwardError


def mix(datasets: Sequence[Any], weights: Sequence[float], size: int | None = None) -> Any:
    """Training data that draws on `datasets` in proportion to `weights`.

    An epoch has `size` examples, by default as many as all have together. If any is a stream, so is the
    mixture, and it never ends.
    """
    is_each_positive = all(isinstance(weight, Real) and 0 < weight < math.inf for weight in weights)
    if not (isinstance(datasets, list | tuple) and 0 < len(datasets) == len(weights) and is_each_positive):
        raise OnwardError(f"mix() takes a list of data sets and a positive weight for each, not {weights!r}.")
    exact = [Fraction(float(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    if not any(map(is_stream, datasets)):
        return _IndexedMixture(datasets, shares, at_least(1, "size", size))
    if size is not None:
        raise OnwardError("A mixture with a stream has no epochs, and so no size. Give the run steps=.")
    return _StreamMixture(datasets, shares)


class _Mixture:
    def __init__(self, datasets: Sequence[Any], shares: list[Fraction]) -> None:
        self._datasets = list(datasets)
        self._sizes = {
            number: size_of(dataset, f"Data set {number} of the mixture")
            for number, dataset in enumerate(datasets)
            if not is_stream(dataset)
        }
        parts = [
            (fingerprint(dataset), f"{float(share):.12g}")
            for dataset, share in zip(datasets, shares, strict=True)
        ]
        self.fingerprint = f"mixture {xxhash.xxh3_64_hexdigest(ascii(parts).encode())}"

    def _drawn(self, number: int, draw: int) -> Any:
        """What an indexed data set gives when it is asked for the `draw`-th time in the run."""
        seed = int.from_bytes(seeds.entropy((seeds.current_seed(), "mixture", number), 8), "little")
        epoch, position = divmod(draw, self._sizes[number])
        (index,) = Order(self._sizes[number], seed, True, None).take(epoch, position, position + 1)
        return self._datasets[number][int(index)]


class _IndexedMixture(_Mixture):
    """Each data set has a run of the indices, which the run's own shuffle then mixes."""

    def __init__(self, datasets: Sequence[Any], shares: list[Fraction], size: int | None) -> None:
        super().__init__(datasets, shares)
        size = size or sum(self._sizes.values())
        self._starts = [round(size * share) for share in accumulate(shares, initial=Fraction())]
        if len(set(self._starts)) < len(self._starts):
            raise OnwardError(f"An epoch of {size} examples has no room for the smallest weight. Raise size.")
        self.fingerprint += f" of {size}"

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = bisect_right(self._starts, index) - 1
        start, stop = self._starts[number : number + 2]
        return self._drawn(number, seeds.now().epoch * (stop - start) + index - start)


class _StreamMixture(_Mixture):
    """The next example comes from whichever data set is furthest behind its share."""

    def __init__(self, datasets: Sequence[Any], shares: list[Fraction]) -> None:
        super().__init__(datasets, shares)
        self._shares = [float(share) for share in shares]
        self._draws = [0] * len(shares)
        streams = [number for number in range(len(shares)) if number not in self._sizes]
        self._cursors = {number: Cursor(datasets[number], (number,)) for number in streams}
        self._places = dict.fromkeys(streams, (0, 0))  # pass and offset

    def __iter__(self) -> Iterator[Any]:
        while True:
            total = sum(self._draws) + 1
            number = max(range(len(self._draws)), key=lambda n: total * self._shares[n] - self._draws[n])
            row = (
                self._streamed(number)
                if number in self._cursors
                else self._drawn(number, self._draws[number])
            )
            self._draws[number] += 1
            yield row

    def state_dict(self) -> dict[str, Any]:
        states = {number: cursor.state() for number, cursor in self._cursors.items()}
        return {"draws": list(self._draws), "places": dict(self._places), "states": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._draws, self._places = list(state["draws"]), dict(state["places"])
        for number, cursor in self._cursors.items():
            cursor.resume(state["states"][number])

    def _streamed(self, number: int) -> Any:
        passes, offset = self._places[number]
        while not (rows := self._cursors[number].read(passes, offset, 1)):
            passes, offset = passes + 1, 0
        self._places[number] = passes, offset + 1
        return rows[0]
