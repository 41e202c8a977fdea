"""The loss of each example, and what the training set's class counts add to it."""

from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from onward.recipes.common.regression import squared_errors

Weighting = Literal["none", "max", "sum"]


def class_weights(kind: Weighting, counts: Tensor) -> Tensor | None:
    if kind == "none":
        return None
    if kind == "max":
        return 1.5 - counts / counts.max()
    # The formula is infinite for a class with no example.
    return torch.where(counts > 0, counts.sum() / (len(counts) * counts), 1.0)


@lru_cache(maxsize=8)
def class_weights_on(device: torch.device, kind: Weighting, counts: tuple[float, ...]) -> Tensor | None:
    """Remembered, because a copy to a GPU makes the host wait for all the work queued there."""
    weights = class_weights(kind, torch.tensor(counts, dtype=torch.float32))
    return None if weights is None else weights.to(device)


def log_odds(counts: Tensor, examples: int) -> Tensor:
    """Half an example on each side keeps a class finite that is never or always present."""
    return torch.log((counts + 0.5) / (examples - counts + 0.5))


def example_losses(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Targets are class ids (single-label) or a boolean table of examples by classes (multi-label).

    Floats are the standardised numbers of regression.
    """
    if targets.is_floating_point():
        return squared_errors(logits, targets)
    if targets.ndim == 1:
        return functional.cross_entropy(logits, targets, weights, reduction="none")
    cells = functional.binary_cross_entropy_with_logits(logits, targets.to(logits), weights, reduction="none")
    return cells.mean(dim=1)
