"""Asks a data set for its own words on an example."""

from bisect import bisect_right
from typing import Any

from torch.utils.data import ConcatDataset, Subset


def own_description(dataset: Any, number: int) -> str | None:
    """Give what `describe(index)` says, also through subsets and joins. It loads no example."""
    if hasattr(dataset, "describe"):
        return str(dataset.describe(number))
    if isinstance(dataset, Subset):
        return own_description(dataset.dataset, int(dataset.indices[number]))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, number)
        return own_description(dataset.datasets[part], number - [0, *dataset.cumulative_sizes][part])
    return None
