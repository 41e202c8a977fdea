"""Asks the task for a batch's loss, and puts the answer into one form."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onward.data.loading import Collate
from onward.errors import OnwardError
from onward.trainer.blocks import spare_recurrent_layers
from onward.trainer.devices import autocast, to_device
from onward.trainer.sharding import Root
from onward.trainer.task import Loss, Task


@dataclass
class Objective:
    """Computes a task's loss with a model, on its device and in its precision."""

    task: Task
    model: nn.Module
    device: torch.device
    precision: str
    root: Root | None = None
    """What a sharded model is used through."""

    def __post_init__(self) -> None:
        is_bf16_on_gpu = self.device.type == "cuda" and self.precision == "bf16"
        self.spares_recurrent_layers = is_bf16_on_gpu and spare_recurrent_layers(self.model)

    @property
    def is_sharded(self) -> bool:
        return self.root is not None

    @property
    def has_counts(self) -> bool:
        return type(self.task).counts is not Task.counts

    @property
    def collate(self) -> Collate | None:
        """Return the task's `collate`, or None for the default, which lets the loader take its fast paths."""
        return None if type(self.task).collate is Task.collate else self.task.collate

    def gathered(self, work: Callable[[], Any]) -> Any:
        """Do work that uses the model, with its weights gathered if it is sharded.

        All ranks must call this.
        """
        return self.root.through(work) if self.root else work()

    def compute(self, batch: Any) -> Tensor | Loss:
        with autocast(self.device, self.precision):
            loss: Tensor | Loss = self.gathered(
                partial(self.task.loss, self.model, to_device(batch, self.device))
            )
        terms = list(loss.terms.values()) if isinstance(loss, Loss) else [loss]
        if not terms or not all(isinstance(term, Tensor) and term.ndim == 0 for term in terms):
            found = [list(term.shape) if isinstance(term, Tensor) else type(term).__name__ for term in terms]
            raise OnwardError(
                f"{type(self.task).__name__}.loss() gave {found}. Return a tensor of one number, the mean "
                "over the batch, or an onward.Loss whose terms are each one number, a sum."
            )
        return loss

    def counts(self, batch: Any) -> dict[str, int]:
        return {name: int(count) for name, count in self.task.counts(batch).items()}


def with_total(terms: dict[str, Any]) -> dict[str, Any]:
    """Return the total loss, followed by its terms if it has several."""
    first, *others = terms.values()
    parts = {name if name != "loss" else "loss_term": term for name, term in terms.items()} if others else {}
    return {"loss": sum(others, first), **parts}
