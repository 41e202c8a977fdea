"""Chooses a few labelled examples, with each class in proportion."""

from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from onward import OnwardError

Seed = Annotated[int, Field(ge=0, lt=2**32)]


def stratified(labels: ArrayLike, size: int, seed: int) -> NDArray[np.intp]:
    """Give the places of at most `size` examples, ascending. Each class keeps its share, and one at least.

    Under one seed, a smaller choice lies within a larger one.
    """
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if size < len(counts):
        raise OnwardError(
            f"task.train_size is {size}, too few for an example of each of {len(counts)} classes. Raise it."
        )
    # RandomState, since NumPy promises that its numbers never change.
    shuffled = np.random.RandomState(seed).permutation(len(classes))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    ranks = np.empty(len(classes), np.intp)
    ranks[by_class] = np.arange(len(classes)) - np.repeat(np.cumsum(counts) - counts, counts)
    # An example is due when that share of all has been taken which would round its class's count up to it.
    due = np.where(ranks, (ranks + 0.5) / counts[classes], 0)
    return np.sort(shuffled[np.argsort(due[shuffled], kind="stable")][:size])
