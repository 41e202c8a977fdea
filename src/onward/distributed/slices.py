"""One step's batch as slices: each is seeded, computed and weighted alone, then all are summed."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from onward import seeds
from onward.distributed.buffers import Buffers, Changes
from onward.distributed.group import Group
from onward.distributed.marks import Marks
from onward.distributed.ordered_sum import OrderedSum, Subtree
from onward.distributed.pass_sum import PassSum
from onward.distributed.sharded.round_sum import RoundSum
from onward.distributed.sharded.units import Unit
from onward.errors import OnwardError, OnwardWarning

Mode = Literal["means", "shares"]
"""What a slice's loss is: its own mean, or its share of the step's mean."""


class SharedState(Protocol):
    """What all slices of a step start from."""

    modules: dict[str, nn.Module]

    def all_parameters(self) -> list[Tensor]:
        """Frozen ones too, since a slice may unfreeze one."""

    def marks(self) -> dict[str, Any]:
        """A value for each thing that no slice may change, which differs once it has changed."""


class Sliced(NamedTuple):
    """A step's data, as one process has it."""

    examples: list[list[int]]
    """Of every slice."""
    batches: dict[int, Any]
    """Of this process's slices. One that has none may get slice 0 as a stand-in."""


class Step:
    """Iterate to get this process's slices. Afterwards `.grad` holds the mean over the whole batch.

    A slice is a micro-batch. Users only iterate; the other public members are for the trainer.
    """

    def __init__(
        self,
        group: Group,
        seed: int,
        number: int,
        data: Sliced,
        count: Callable[[Any], Any] | None,
        shared: SharedState,
        units: list[Unit],
    ) -> None:
        """`units` are those of the sharded models, if there are any."""
        self._units = units
        self._group = group
        self._seed = seed
        self._number = number
        self._examples, self._batches = data
        self._own = group.own_slices(len(self._examples))
        self._shared = shared
        self._counts = self._counted(count) if count else list(map(len, data.examples))
        if not all(0 <= value < float("inf") for value in self._counts):
            raise OnwardError(f"count gave {self._counts} at step {number + 1}. Each must be 0 or more.")
        self.size = sum(map(len, self._examples))
        self._passes = 0
        self._slice: int | None = None
        self._is_stand_in = False
        self._sum: PassSum | RoundSum | None = None
        self.marks = Marks()
        self.notes: dict[int, Any] = {}
        """By slice, for the trainer. After a pass, every process has those of all slices."""

    def __iter__(self) -> Iterator[Any]:
        yield from self.each_slice("means")
        self.seed_after()

    def all_examples(self) -> list[int]:
        return [example for part in self._examples for example in part]

    @property
    def batches(self) -> dict[int, Any]:
        """This process's, by slice."""
        return self._batches

    def again(self, batches: dict[int, Any]) -> None:
        """Go back to before the first pass, with these batches, and mark the gradients exactly."""
        self._batches, self._passes, self.notes, self.marks = batches, 0, {}, Marks(is_exact=True)

    def marks_of_others(self, batches: dict[int, Any], backward: Callable[[Any, float], object]) -> Marks:
        """Compute another process's slices as that would, with `backward(batch, weight)`, and sum nothing."""
        parameters, total, marks = self._shared.all_parameters(), OrderedSum(), Marks(is_exact=True)
        at_start = Buffers(self._shared.modules.values())
        for index, batch in sorted(batches.items()):
            seeds.seed_globals(self._seed, "step", self._number, 0, index)
            backward(batch, self._counts[index])
            at_start.put_back()
            gradients = {
                n: p.grad for n, p in enumerate(parameters) if p.grad is not None and not p.grad.is_sparse
            }
            total.add(Subtree(index, 1, gradients))
            for parameter in parameters:
                parameter.grad = None
        for row, subtree in enumerate(total.subtrees):
            for number, gradient in subtree.gradients.items():
                marks.add(number, row, gradient)
        return marks

    def seed_before(self) -> None:
        seeds.seed_globals(self._seed, "before slices", self._number)

    def seed_after(self) -> None:
        seeds.seed_globals(self._seed, "after slices", self._number, self._passes - 1)

    def _counted(self, count: Callable[[Any], Any]) -> list[Any]:
        numbers = iter(self._own)

        def seeded(batch: Any) -> float:
            seeds.seed_globals(self._seed, "count", self._number, next(numbers))
            return float(count(batch))

        return self.of_all_slices(seeded)

    def of_all_slices(self, measure: Callable[[Any], Any]) -> list[Any]:
        own = {index: measure(self._batches[index]) for index in self._own}
        shares = self._group.share(f"the counts of step {self._number + 1}", own)
        values = {index: value for share in shares for index, value in share.items()}
        return [values[index] for index in sorted(values)]

    def each_slice(self, mode: Mode) -> Iterator[Any]:
        """Make one pass over this process's slices, and sum the gradients over all processes."""
        self.require_whole_passes()
        is_alone = len(self._examples) == 1 and self._group.size == 1
        if is_alone and mode == "shares" and not self._units:
            # The slice's gradient is the step's, and a task has no run.state to change.
            self._slice = 0
            seeds.seed_globals(self._seed, "step", self._number, self._passes, 0)
            yield self._batches[0]
            self._slice, self._passes = None, self._passes + 1
            return
        marks, parameters, total = self._shared.marks(), self._shared.all_parameters(), sum(self._counts)
        weights = [1 if mode == "shares" else count and count / total for count in self._counts]
        self._sum = (
            RoundSum(self._group, self._units, parameters, weights, self.marks)
            if self._units
            else PassSum(self._group, parameters, weights, mode == "shares", self.marks)
        )
        at_start = Buffers(() if is_alone else self._shared.modules.values())
        watched = [] if is_alone else [p for p in parameters if not nn.parameter.is_lazy(p)]
        versions = [parameter._version for parameter in watched]
        with self._sum.taking() if isinstance(self._sum, RoundSum) else nullcontext():
            changes = yield from self._own_slices(self._sum, at_start)
        if versions != [parameter._version for parameter in watched]:
            warnings.warn(
                "A weight changes inside a slice, as with Embedding(max_norm=...), so the result depends on "
                "the number of processes. Change it after the slices.",
                OnwardWarning,
                stacklevel=2,
            )
        self._slice, self._is_stand_in = None, False
        if changed := [name for name, mark in self._shared.marks().items() if mark != marks[name]]:
            raise OnwardError(
                f"{changed[0]} was changed inside a slice at step {self._number + 1}, so the result would "
                "depend on which process computes which slice. Inside `for ... in step`, compute losses, "
                "call backward() and run.log(), and draw from the global generators. Do the rest after it."
            )
        device = parameters[0].device if parameters else torch.device("cpu")
        self._join_the_others(self._sum, at_start, changes, device)
        self._sum = None
        self._passes += 1

    def _own_slices(self, total: PassSum | RoundSum, at_start: Buffers) -> Any:
        """Yields their batches, and returns what slice 0 did to the buffers."""
        turns = list(self._own)
        if self._units:  # FSDP needs as many forward and backward passes in every process
            turns += [next(iter(self._batches))] * (-(-len(self._examples) // self._group.size) - len(turns))
        kept, changes = at_start, {}
        for turn, index in enumerate(turns):
            if turn:
                at_start.put_back()
            self._slice, self._is_stand_in = index, turn >= len(self._own)
            seeds.seed_globals(self._seed, "step", self._number, self._passes, index)
            yield self._batches[index]
            total.take(index)
            changed = at_start.changes()
            if index == 0 and not self._is_stand_in:
                changes = changed
                kept = Buffers(self._shared.modules.values() if len(turns) > 1 else ())
        if turns:
            kept.put_back()
        return changes

    def _join_the_others(self, total: Any, at_start: Buffers, changes: Changes, device: torch.device) -> None:
        if self._group.size == 1:
            return total.finish([total.holding()] if self._units else [])  # type: ignore[no-any-return]
        report = (total.holding(), changes, self.notes)
        reports = self._group.share(f"pass {self._passes + 1} of step {self._number + 1}", report)
        self.notes = {index: note for _, _, notes in reports for index, note in notes.items()}
        total.finish([holding for holding, _, _ in reports])
        if changes := reports[0][1]:
            with self._group.connected():
                at_start.broadcast(changes, self._group.is_rank_zero, device)

    def sending(self) -> AbstractContextManager[None]:
        """Around a slice's last backward pass, so that the exchange can begin during it."""
        if isinstance(self._sum, PassSum) and self._slice == self._own[-1]:
            return self._sum.sending(self._own[-1])
        return nullcontext()

    def place(self) -> tuple[tuple[int, int], float]:
        """Where a value logged now stands in the step's order, and its weight."""
        if self._slice is None:
            return (self._passes, -1), 1.0
        return (self._passes, self._slice), 0.0 if self._is_stand_in else self._counts[self._slice]

    def require_whole_passes(self) -> None:
        if self._slice is not None:
            raise OnwardError(
                f"The loop over the slices of step {self._number + 1} was left early, so the gradient is "
                "incomplete. Let `for ... in step` run to its end, and decide after it."
            )
