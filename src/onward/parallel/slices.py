"""One step's batch as slices: each is seeded, computed and weighted alone, then all are summed."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from onward import seeds
from onward.errors import OnwardError
from onward.parallel.buffers import Buffers
from onward.parallel.ordered_sum import Gradients, OrderedSum, Subtree, add_gradients


class SharedState(Protocol):
    """What all slices of a step start from."""

    modules: dict[str, nn.Module]

    def parameters(self) -> list[Tensor]: ...

    def marks(self) -> dict[str, Any]:
        """A value for each thing that no slice may change, which differs once it has changed."""


def cut_into_slices(examples: list[int], slices: int) -> list[list[int]]:
    """Runs of nearly equal size. A batch with fewer examples than slices gets fewer slices."""
    slices = min(slices, len(examples))
    size, larger = divmod(len(examples), slices)
    starts = [index * size + min(index, larger) for index in range(slices + 1)]
    return [examples[starts[index] : starts[index + 1]] for index in range(slices)]


class Step:
    """Iterate to get this process's slices. Afterwards `.grad` holds the mean over the whole batch."""

    def __init__(
        self,
        seed: int,
        number: int,
        examples: list[list[int]],
        batches: dict[int, Any],
        count: Callable[[Any], Any] | None,
        shared: SharedState,
    ) -> None:
        self._seed = seed
        self._number = number
        self._examples = examples
        self._batches = batches
        self._shared = shared
        self._counts = [float(count(b)) for b in batches.values()] if count else [len(e) for e in examples]
        if not all(0 <= value < float("inf") for value in self._counts):
            raise OnwardError(f"count gave {self._counts} at step {number + 1}. Each must be 0 or more.")
        self._passes = 0
        self._slice: int | None = None

    def __iter__(self) -> Iterator[Any]:
        return self._pass(weigh=True)

    def _pass(self, weigh: bool) -> Iterator[Any]:
        """Without `weigh`, the caller's losses are already shares of the step's mean."""
        self._require_whole_passes()
        marks = self._shared.marks()
        if len(self._examples) == 1 and self._counts[0]:
            yield self._enter(0)
        else:
            yield from self._summed_slices(weigh)
        self._slice = None
        if changed := [name for name, mark in self._shared.marks().items() if mark != marks[name]]:
            raise OnwardError(
                f"{changed[0]} was changed inside a slice at step {self._number + 1}, so the result would "
                "depend on which process computes which slice. Inside `for ... in step`, compute losses, "
                "call backward() and run.log(), and draw from the global generators. Do the rest after it."
            )
        seeds.seed_globals(self._seed, "after slices", self._number, self._passes)
        self._passes += 1

    def _summed_slices(self, weigh: bool) -> Iterator[Any]:
        parameters = self._shared.parameters()
        earlier = _take_gradients(parameters)
        at_start = Buffers(self._shared.modules.values())
        kept = at_start
        total = OrderedSum()
        for index in self._batches:
            if index:
                at_start.put_back()
            yield self._enter(index)
            gradients = _take_gradients(parameters)
            if weigh and not self._counts[index]:
                gradients = [None] * len(parameters)  # a mean over nothing is NaN, even times 0
            elif weigh and (present := [gradient for gradient in gradients if gradient is not None]):
                torch._foreach_mul_(present, self._counts[index] / sum(self._counts))
            total.add(Subtree(index, 1, gradients))
            if not index:
                at_start.warn_of_changes()
                kept = Buffers(self._shared.modules.values())
        kept.put_back()
        for parameter, gradient in zip(parameters, add_gradients(earlier, total.total()), strict=True):
            parameter.grad = gradient

    def _place(self) -> tuple[tuple[int, int], float]:
        """Where a value logged now stands in the step's order, and its weight."""
        if self._slice is None:
            return (self._passes, -1), 1.0
        return (self._passes, self._slice), self._counts[self._slice]

    def _enter(self, index: int) -> Any:
        self._slice = index
        seeds.seed_globals(self._seed, "step", self._number, self._passes, index)
        return self._batches[index]

    def _require_whole_passes(self) -> None:
        if self._slice is not None:
            raise OnwardError(
                f"The loop over the slices of step {self._number + 1} was left early, so the gradient is "
                "incomplete. Let `for ... in step` run to its end, and decide after it."
            )


def _take_gradients(parameters: list[Tensor]) -> Gradients:
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    return gradients
