"""Chooses the rows of the training file that validate when there is no validation file."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.classes import Targets
from onward.recipes.common.settings import held_out

_FEWEST = 5  # rows. A score on fewer would pick the best checkpoint by chance.


def held_out_rows(path: Path, targets: Targets, size: float) -> NDArray[np.bool_]:
    """Whether each row validates. Single labels keep their shares, and the run's seed plays no part."""
    total = len(targets)
    is_held = np.zeros(total, np.bool_)
    if (count := held_out(size, total)) >= total:
        raise OnwardError(f"{path} has {total} rows, too few to validate on {count}. Lower task.valid_size.")
    if size < 1 and count < _FEWEST:
        return is_held
    order = np.random.RandomState(0).permutation(total)
    classes = targets[order] if targets.dtype.kind == "i" else np.zeros(total, np.int64)
    by_class, sizes = np.argsort(classes, kind="stable"), np.bincount(classes)
    size_of_class = sizes.repeat(sizes)
    place = np.arange(total) - (sizes.cumsum() - sizes).repeat(sizes)
    # Rows are taken in the order of how far into their class they lie. A class's last row goes last.
    depth = np.where(place + 1 < size_of_class, (place + 0.5) / size_of_class, 1)
    is_held[order[by_class[np.argsort(depth, kind="stable")[:count]]]] = True
    return is_held
