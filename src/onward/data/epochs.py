"""Epochs of a fixed number of examples, whatever the data's size."""

import numpy as np

from onward.data.order import Indices, Order


class FixedEpochs:
    """The data's passes, laid end to end and cut anew. No example repeats before all have come."""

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
