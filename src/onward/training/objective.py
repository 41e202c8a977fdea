"""Asks the task for a batch's loss, and puts the answer into one form."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from onward.data.loading import Collate
from onward.errors import OnwardError
from onward.training.devices import autocast, to_device
from onward.training.task import Loss, Task


@dataclass
class Objective:
    task: Task
    model: nn.Module
    device: torch.device
    precision: str

    @property
    def collate(self) -> Collate | None:
        """None for the default, which lets the loader take its short cuts."""
        return None if type(self.task).collate is Task.collate else self.task.collate

    def compute(self, batch: Any) -> Tensor | Loss:
        with autocast(self.device, self.precision):
            loss = self.task.loss(self.model, to_device(batch, self.device))
        terms = list(loss.terms.values()) if isinstance(loss, Loss) else [loss]
        if not terms or not all(isinstance(term, Tensor) and term.ndim == 0 for term in terms):
            found = [list(term.shape) if isinstance(term, Tensor) else type(term).__name__ for term in terms]
            raise OnwardError(
                f"{type(self.task).__name__}.loss() gave {found}. Return a tensor of one number, the mean "
                "over the batch, or an onward.Loss whose terms are each one number, a sum."
            )
        return loss

    def counts(self, batches: Iterable[Any]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for batch in batches:
            counts.update({name: int(count) for name, count in self.task.counts(batch).items()})
        return counts


def with_total(terms: dict[str, Any]) -> dict[str, Any]:
    """The loss, followed by its terms if it has several."""
    first, *others = terms.values()
    parts = {name if name != "loss" else "loss_term": term for name, term in terms.items()} if others else {}
    return {"loss": sum(others, first), **parts}
