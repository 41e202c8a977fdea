"""Computes the order of an epoch's examples, as a function of (seed, epoch, position).

Only integer hashing is used, because NumPy does not promise that its samplers stay the same between versions.
The order is part of the run folder's format: tests pin it.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from onward.seeds import entropy

Indices = NDArray[np.int64]
Words = NDArray[np.uint64]

# A Feistel network mixes a few bits poorly, so up to this size the shuffle is a sort by hashes.
_SORTED_UP_TO = 4096
_ROUNDS = 8


class Order:
    """Orders examples: as stored, shuffled, or drawn with replacement in proportion to `weights`."""

    def __init__(self, size: int, seed: int, shuffle: bool, weights: NDArray[np.float64] | None) -> None:
        self.size = size
        self.seed = seed
        self.shuffle = shuffle
        self._cumulative = None if weights is None else np.cumsum(weights)

    def take(self, epoch: int, start: int, stop: int) -> Indices:
        """Return the examples at positions `start` up to `stop` of an epoch."""
        return self.at(epoch, np.arange(start, min(stop, self.size)))

    def at(self, epoch: int, places: Indices) -> Indices:
        """Return the examples at any positions of an epoch."""
        positions = places.astype(np.uint64)
        if self._cumulative is not None:
            (key,) = _keys(1, self.seed, "draw", epoch)
            uniform = (_hashed(positions, key) >> np.uint64(11)) * 2.0**-53
            drawn: Indices = np.searchsorted(self._cumulative, uniform * self._cumulative[-1], side="right")
            return drawn
        if not self.shuffle:
            return positions.astype(np.int64)
        if self.size <= _SORTED_UP_TO:
            return _small_shuffle(self.size, self.seed, epoch)[places]
        return _feistel(positions, self.size, _keys(_ROUNDS, self.seed, "shuffle", epoch))


def permutation(size: int, seed: int, purpose: str, epoch: int) -> Indices:
    (key,) = _keys(1, seed, purpose, epoch)
    return np.argsort(_hashed(np.arange(size, dtype=np.uint64), key), kind="stable")


@lru_cache(maxsize=256)  # a mixture asks for a few examples of each of its data sets at every step
def _small_shuffle(size: int, seed: int, epoch: int) -> Indices:
    return permutation(size, seed, "shuffle", epoch)


def _feistel(positions: Words, size: int, keys: Words) -> Indices:
    """Permute the next power of four, and again for whatever lands outside the data, until it is inside."""
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    outside = np.arange(len(positions))
    while len(outside):
        left, right = positions[outside] >> half, positions[outside] & mask
        for key in keys:
            left, right = right, left ^ (_hashed(right, key) & mask)
        positions[outside] = (left << half) | right
        outside = outside[positions[outside] >= size]
    return positions.astype(np.int64)


def _keys(count: int, seed: int, purpose: str, epoch: int) -> Words:
    return np.frombuffer(entropy((seed, "order", purpose, epoch), 8 * count), "<u8")


def _hashed(values: Words, key: np.uint64) -> Words:
    """Return SplitMix64's outputs numbered `values`, from the state `key`."""
    words: Words = values * np.uint64(0x9E3779B97F4A7C15) + key
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


class FixedEpochs:
    """Cuts consecutive passes over the data into epochs of `size`.

    No example repeats before all have come.
    """

    def __init__(self, passes: Order, size: int) -> None:
        self._passes = passes
        self.size = size
        self.seed = passes.seed

    def take(self, epoch: int, start: int, stop: int) -> Indices:
        taken = [np.zeros(0, np.int64)]
        place, end = epoch * self.size + start, epoch * self.size + stop
        while place < end:
            number, offset = divmod(place, self._passes.size)
            taken.append(self._passes.take(number, offset, min(self._passes.size, offset + end - place)))
            place += len(taken[-1])
        return np.concatenate(taken)
