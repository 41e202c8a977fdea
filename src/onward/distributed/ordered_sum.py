"""Adds the slices' gradients in one fixed order, since floating-point sums depend on it.

Slices are the leaves of a binary tree whose subtrees are the aligned runs of 2, 4, 8... slices. Two
sibling subtrees are added as soon as both are there, so about log2(slices) partial sums are held.
Feeding whole subtrees gives the same bytes as feeding their leaves, which is what lets each process
sum its own.
"""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any, NamedTuple

from torch import Tensor

Gradients = dict[Any, Tensor]
"""A parameter that no slice used has no entry, so that optimizers skip it."""
Span = tuple[int, int]


class Subtree(NamedTuple):
    """The summed gradients of `size` consecutive slices, from slice `first` on."""

    first: int
    size: int
    gradients: Gradients


class OrderedSum:
    """Sums subtrees that are added from left to right, merging siblings as soon as both are there."""

    def __init__(self, subtrees: Iterable[Subtree] = ()) -> None:
        self.subtrees: list[Subtree] = []
        for subtree in subtrees:
            self.add(subtree)

    def add(self, subtree: Subtree) -> None:
        """Take over the next subtree from the left. Its tensors may be overwritten."""
        while self.subtrees and _are_siblings(self.subtrees[-1], subtree):
            left = self.subtrees.pop()
            subtree = Subtree(left.first, 2 * left.size, add_gradients(left.gradients, subtree.gradients))
        self.subtrees.append(subtree)

    def take(self, key: Any) -> "OrderedSum":
        """Move one parameter's partial sums into a sum of their own."""
        return OrderedSum(
            Subtree(first, size, {key: gradients.pop(key)} if key in gradients else {})
            for first, size, gradients in self.subtrees
        )

    def total(self) -> Gradients:
        gradients = self.subtrees.pop().gradients
        while self.subtrees:
            gradients = add_gradients(self.subtrees.pop().gradients, gradients)
        return gradients


def add_gradients(left: Gradients, right: Gradients) -> Gradients:
    """Add into `left`, and empty `right`."""
    while right:
        key, gradient = right.popitem()
        left[key] = add(left.get(key), gradient)
    return left


def add(left: Tensor | None, right: Tensor) -> Tensor:
    if left is None:
        return right
    return right.add_(left) if left.is_sparse and not right.is_sparse else left.add_(right)


def sum_rows(rows: Tensor, spans: list[Span]) -> Tensor:
    """Sum the subtrees that stand in the rows of one tensor, which is overwritten."""
    if len({size for _, size in spans}) > 1:
        return OrderedSum(Subtree(*span, {0: row}) for span, row in zip(spans, rows, strict=True)).total()[0]
    while len(rows) > 1:  # the same tree a level at a time: 9 kernels for 512 processes, not 511
        rows[:-1:2].add_(rows[1::2])
        rows = rows[::2]
    return rows[0]


@lru_cache(maxsize=256)
def cut(count: int, parts: int) -> tuple[range, ...]:
    """Cut `count` items into ranges of nearly equal length, the longer ones first. The last may be empty."""
    size, longer = divmod(count, parts)
    starts = [index * size + min(index, longer) for index in range(parts + 1)]
    return tuple(range(starts[index], starts[index + 1]) for index in range(parts))


@cache
def spans_by_process(slices: int, processes: int) -> list[list[Span]]:
    """Return, for each rank, the first slice and the size of each subtree that it ends up holding."""
    return list(map(spans_of, cut(slices, processes)))


@lru_cache(maxsize=256)
def spans_of(slices: range) -> list[Span]:
    """Return the first slice and the size of each largest subtree within these slices."""
    return [
        (first, size) for first, size, _ in OrderedSum(Subtree(index, 1, {}) for index in slices).subtrees
    ]


def _are_siblings(left: Subtree, right: Subtree) -> bool:
    return left.size == right.size and left.first % (2 * left.size) == 0
