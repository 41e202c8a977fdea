"""Takes back a step's forward and backward passes, where they are known to change nothing else."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from onward.checkpoint.witness import describe_batch, sampled_digest
from onward.distributed.buffers import Buffers
from onward.distributed.slices import Step
from onward.run.context import RunContext
from onward.trainer.objective import Objective

_MOST_COPIED_BYTES = 2**26


class Undoing:
    """Notes buffers and modes before each step. It studies some steps, to learn what else is written to."""

    def __init__(self, objective: Objective, always_copies_buffers: bool) -> None:
        self._objective = objective
        self._always_copies_buffers = always_copies_buffers
        self._buffer_bytes = 0
        self._buffers: Buffers | None = None
        self._before: tuple[Any, Any] | None = None
        self._batches: dict[int, Any] | None = None
        self._has_studied = self._writes_weights = self._writes_batches = False
        self._highest_version = 0
        self._modules: list[nn.Module] = []
        self._parameters: list[Tensor] = []
        self._flags: tuple[list[bool], list[bool]] = [], []

    def begin(self, step: Step, studies: bool) -> None:
        model = self._objective.model
        self._before = self._batches = None
        if studies or not self._has_studied:
            self._modules, self._parameters = list(model.modules()), list(model.parameters())
            tensors = [*self._parameters, *model.buffers()]
            self._buffer_bytes = sum(
                each.numel() * each.itemsize for each in model.buffers() if not is_lazy(each)
            )
            self._before = None if any(map(is_lazy, tensors)) else self._marks(step)
            self._highest_version = max([self._highest_version, *_versions(step.batches)])
        self._flags = (
            [each.training for each in self._modules],
            [each.requires_grad for each in self._parameters],
        )
        if studies or self._writes_batches:
            self._batches = _copied(step.batches)
        copies = 0 < self._buffer_bytes <= _MOST_COPIED_BYTES or self._always_copies_buffers
        self._buffers = Buffers([model]) if copies else None

    def after_passes(self, step: Step) -> None:
        if self._before:
            weights, batches = self._marks(step)
            self._writes_weights |= weights != self._before[0]
            self._writes_batches |= batches != self._before[1]
            self._has_studied = True

    def is_possible(self, context: RunContext) -> bool:
        has_buffers = self._buffers is not None or not self._buffer_bytes
        used = {"task": self._objective.task, "model": self._objective.model}
        is_pure = self._has_studied and has_buffers and not self._writes_weights
        return is_pure and not context.tracked.found.may_be_changed_by(used)

    def batches(self, step: Step) -> dict[int, Any] | None:
        """Give the step's batches as they were loaded, or None if the loss may have written to them."""
        if self._batches is not None:
            return _copied(self._batches)
        is_written = self._writes_batches or any(
            each > self._highest_version for each in _versions(step.batches)
        )
        return None if is_written else step.batches

    def put_back_buffers(self) -> None:
        if self._buffers:
            self._buffers.put_back()

    def undo(self, context: RunContext) -> None:
        self.put_back_buffers()
        for module, is_training in zip(self._modules, self._flags[0], strict=True):
            module.training = is_training
        for parameter, requires_grad in zip(self._parameters, self._flags[1], strict=True):
            parameter.requires_grad = requires_grad
        for parameter in context.tracked.all_parameters():
            parameter.grad = None
        context.metrics.drop_after(context.state.position.step)

    def _marks(self, step: Step) -> tuple[Any, Any]:
        weights = list(self._objective.model.parameters())
        batches = [describe_batch(batch).digest for batch in step.batches.values()]
        return (sampled_digest(weights), [each._version for each in weights]), batches


def _versions(batches: dict[int, Any]) -> list[int]:
    return [
        leaf._version for leaf in tree_leaves(batches) if isinstance(leaf, Tensor) and not leaf.is_inference()
    ]


def _copied(batches: dict[int, Any]) -> dict[int, Any] | None:
    try:
        return copy.deepcopy(batches)
    except Exception:  # an object's own __reduce__ may raise anything
        return None
