"""Finds the first step whose loss or gradient is not finite."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from onward.distributed.group import Group
from onward.errors import RunFailure

_SHOWN_EXAMPLES = 64
_MOST_UNCHECKED = 100


class _Unchecked(NamedTuple):
    """A step whose loss and gradient norm are still on the device."""

    step: int
    examples: list[int]
    loss: Tensor
    norm: Tensor


class LateWatch:
    """Checks several steps at a time, after the fact, since reading a number from a GPU costs a sync.

    Meanwhile `halt` tells the fused optimizer, on the device, to leave the weights alone.
    """

    def __init__(self, group: Group, device: torch.device, allows_overflow: bool) -> None:
        self._group = group
        self._allows_overflow = allows_overflow
        self._unchecked: list[_Unchecked] = []
        self.halt = torch.zeros((), device=device)

    def note(self, step: int, examples: list[int], losses: list[Tensor], norm: Tensor) -> None:
        zero = torch.zeros_like(self.halt)
        is_bad = zero + ~norm.isfinite()
        self.halt = is_bad if self._allows_overflow else torch.maximum(self.halt, is_bad)
        loss = sum((loss.float() for loss in losses), zero)
        self._unchecked.append(
            _Unchecked(step, examples, loss, zero if self._allows_overflow else zero + norm)
        )
        if len(self._unchecked) == _MOST_UNCHECKED:
            self.check()

    def check(self) -> None:
        """Raise at the first step that is not finite.

        All ranks must call this: each has only its own losses.
        """
        steps, self._unchecked = self._unchecked, []
        if not steps:
            return
        numbers = torch.stack(
            [number.float() for step in steps for number in (step.loss, step.norm)]
        ).tolist()
        first = next(
            (place for place, number in enumerate(numbers) if not math.isfinite(number)), len(numbers)
        )
        place, is_norm = divmod(min(self._group.share("the check of the losses", first)), 2)
        if place < len(steps):
            raise not_finite("gradient" if is_norm else "loss", steps[place].step, steps[place].examples)


def listed(examples: list[int]) -> str:
    more = f" and {len(examples) - _SHOWN_EXAMPLES} more" * (len(examples) > _SHOWN_EXAMPLES)
    return ", ".join(map(str, examples[:_SHOWN_EXAMPLES])) + more


def not_finite(what: str, finished: int, examples: list[int]) -> RunFailure:
    return RunFailure(
        f"The {what} of step {finished + 1} is not finite. "
        "That step has not reached the weights or a checkpoint.\n"
        f"The step's examples, counted from 0: {listed(examples)}.\n"
        "Mend the data, lower optimizer.lr, or add nonfinite=skip to pass over such steps."
    )
