"""Adds the slices' gradients in one fixed order, since floating-point sums depend on it.

Slices are the leaves of a binary tree whose subtrees are the aligned runs of 2, 4, 8... slices. Two
sibling subtrees are added as soon as both are there, so about log2(slices) partial sums are held.
"""

from typing import NamedTuple

from torch import Tensor

Gradients = list[Tensor | None]


class Subtree(NamedTuple):
    first: int
    size: int
    gradients: Gradients


class OrderedSum:
    def __init__(self) -> None:
        self.subtrees: list[Subtree] = []

    def add(self, subtree: Subtree) -> None:
        """Take over the next subtree from the left. Its tensors may be overwritten."""
        while self.subtrees and _are_siblings(self.subtrees[-1], subtree):
            left = self.subtrees.pop()
            subtree = Subtree(left.first, 2 * left.size, add_gradients(left.gradients, subtree.gradients))
        self.subtrees.append(subtree)

    def total(self) -> Gradients:
        gradients = self.subtrees.pop().gradients
        while self.subtrees:
            gradients = add_gradients(self.subtrees.pop().gradients, gradients)
        return gradients


def add_gradients(left: Gradients, right: Gradients) -> Gradients:
    """Add into `left`. A parameter that neither side used keeps None, so that optimizers skip it."""
    return [_add(a, b) for a, b in zip(left, right, strict=True)]


def _add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    if left is None or right is None:
        return right if left is None else left
    return right.add_(left) if left.is_sparse and not right.is_sparse else left.add_(right)


def _are_siblings(left: Subtree, right: Subtree) -> bool:
    return left.size == right.size and left.first % (2 * left.size) == 0
