"""Finds the first step whose loss or gradient is not finite."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from onward.distributed.group import Group
from onward.errors import RunFailure

_SHOWN_EXAMPLES = 64
_MOST_UNCHECKED = 100


class _Unchecked(NamedTuple):
    """A step whose loss and gradient norm are still on the device."""

    step: int
    examples: list[int]
    losses: dict[int, Tensor]
    """Those of this process, by slice."""
    norm: Tensor


class LateWatch:
    """Checks several steps at a time, after the fact, since reading a number from a GPU costs a sync.

    Meanwhile `guard` keeps a gradient that is not finite from the weights, on the device.
    """

    def __init__(
        self, group: Group, device: torch.device, allows_overflow: bool, losses: list[float]
    ) -> None:
        """`losses` gains the loss of each step that is found to have moved the weights."""
        self._group = group
        self._allows_overflow = allows_overflow
        self._losses = losses
        self._unchecked: list[_Unchecked] = []
        self._halt = torch.zeros((), device=device)

    def note(self, step: int, examples: list[int], losses: dict[int, Tensor], norm: Tensor) -> None:
        zero = torch.zeros_like(self._halt)
        is_bad = zero + ~norm.isfinite()
        self._halt = is_bad if self._allows_overflow else torch.maximum(self._halt, is_bad)
        self._unchecked.append(_Unchecked(step, examples, losses, zero + norm))
        if len(self._unchecked) == _MOST_UNCHECKED:
            self.check()

    def guard(self, optimizer: Optimizer) -> None:
        """Call before the optimizer's step. After a bad step, a fused one stands still.

        Any other gets zeros, and so still follows its momentum. That will not do for fp16's overflows.
        """
        if optimizer.defaults.get("fused"):
            vars(optimizer)["found_inf"] = self._halt
            return
        halts = self._halt.bool()
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if parameter.grad is not None:
                parameter.grad.masked_fill_(halts, 0)

    def check(self) -> None:
        """Raise at the first step that is not finite.

        All ranks must call this: each has only its own losses.
        """
        steps, self._unchecked = self._unchecked, []
        if not steps:
            return
        on_device = [number for step in steps for number in (step.norm, *step.losses.values())]
        numbers = iter(
            torch.stack([number.to(self._halt.device, torch.float64) for number in on_device]).tolist()
        )
        own = [(next(numbers), {index: next(numbers) for index in step.losses}) for step in steps]
        for step, *found in zip(steps, *self._group.share("the check of the losses", own), strict=True):
            by_slice = sorted(item for _, losses in found for item in losses.items())
            if not math.isfinite(loss := sum(value for _, value in by_slice)):
                raise not_finite("loss", step.step, step.examples)
            if all(math.isfinite(norm) for norm, _ in found):
                self._losses.append(loss)
            elif not self._allows_overflow:
                raise not_finite("gradient", step.step, step.examples)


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
