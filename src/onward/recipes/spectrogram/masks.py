"""Hides bands of time and of frequency: 80% are zeroed, 10% replaced from elsewhere, and 10% left."""

import random
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MOST_FRAMES, _MOST_BINS = 5, 2
# BrainBERT's constants for adaptive masks. They take the rows to span these frequencies, whatever they do.
_ROWS_SPAN = (0.01, 250)
_LEAST_GAP, _MARGIN = 16, 7

Band = tuple[int, int, int, NDArray[np.bool_] | bool]
"""Its axis, its start and stop there, and which of the cells between those it takes."""


def masked(spectrogram: Tensor, rate: float, is_adaptive: bool) -> tuple[Tensor, Tensor]:
    """The model's input, and where its targets are."""
    whole = spectrogram.numpy()
    shown, is_target = whole.copy(), np.zeros(whole.shape, np.bool_)
    for axis, start, stop, cells in (_adaptive if is_adaptive else _fixed)(len(whole), whole.shape[1], rate):
        source, into, marks = (np.moveaxis(array, axis, 0) for array in (whole, shown, is_target))
        marks[start:stop] |= cells
        if (fate := random.random()) < 0.8:
            np.copyto(into[start:stop], 0, where=cells)
        elif fate < 0.9:
            elsewhere = random.randrange(len(source) - (stop - start) + 1)
            np.copyto(into[start:stop], source[elsewhere : elsewhere + stop - start], where=cells)
    return torch.from_numpy(shown), torch.from_numpy(is_target)


def _fixed(frames: int, bins: int, rate: float) -> Iterator[Band]:
    for axis, length, most in ((0, frames, _MOST_FRAMES), (1, bins, _MOST_BINS)):
        free = 0
        for start in range(length - most):
            if start >= free and random.random() < rate:
                stop = start + random.randint(1, most)
                free = stop + 1  # so that the next does not touch it
                yield axis, start, stop, True


def _adaptive(frames: int, bins: int, rate: float) -> Iterator[Band]:
    """A superlet is blurred in time at low frequencies, and in frequency at high ones. So are these."""
    cells, free = _time_band(bins, random.randint(1, 2)), _MARGIN
    for centre in range(_MARGIN, frames - _MARGIN):
        if centre >= free and random.random() < rate:
            free = centre + _LEAST_GAP
            yield 0, centre - _MARGIN, centre + _MARGIN + 1, cells
    for row, frequency in enumerate(np.linspace(*_ROWS_SPAN, bins)):
        if random.random() < rate:
            yield 1, row, min(bins, row + max(1, int(4.9 * frequency / _ROWS_SPAN[1]))), True


@cache
def _time_band(bins: int, least_reach: int) -> NDArray[np.bool_]:
    reach = np.floor(np.maximum(least_reach, 200 / (25 + np.linspace(*_ROWS_SPAN, bins))))
    cells: NDArray[np.bool_] = np.abs(np.arange(-_MARGIN, _MARGIN + 1))[:, None] <= reach
    return cells
