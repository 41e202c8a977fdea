"""Regression: the model learns standardised labels, and scores and predictions are in the labels' units."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from onward import OnwardError
from onward.recipes.common.classes import Classes, Targets
from onward.recipes.common.numbers import numbers_fault, read_numbers, total_fault
from onward.recipes.common.rows import LabelColumn
from onward.recipes.common.scores import regression_scores
from onward.recipes.common.stored import reading_saved

_FILE = "scale.json"


@dataclass(frozen=True)
class Scale:
    """The mean and standard deviation of the training file's labels. It stands where `Classes` would."""

    mean: float
    std: float

    names: ClassVar[list[str]] = ["standardised value"]
    """Of the model's one output, as transformers shows it."""
    multi_label: ClassVar[bool] = False

    @classmethod
    def find(cls, training: LabelColumn) -> Self:
        numbers = read_numbers(training)
        if numbers.min() == numbers.max():
            raise OnwardError(
                f"Every row of {training.path} has the label {numbers[0]:g}. "
                "Check that task.label names the right column."
            )
        # These sums are the same on every processor, unlike NumPy's.
        mean = math.fsum(numbers / len(numbers))
        return cls(mean, math.hypot(*(numbers - mean).tolist()) / math.sqrt(len(numbers)))

    @classmethod
    def reopen(cls, folder: Path) -> Self:
        with reading_saved("mean and standard deviation"):
            return cls(**json.loads((folder / _FILE).read_bytes()))

    def export(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self), indent=2))

    def targets(self, column: LabelColumn, other_cure: str = "") -> NDArray[np.float32]:
        return ((read_numbers(column) - self.mean) / self.std).astype(np.float32)

    def values(self, outputs: Tensor) -> Tensor:
        """Gives the model's outputs in the labels' units."""
        return outputs.detach().cpu().double() * self.std + self.mean

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        return regression_scores(self.values(outputs), self.values(targets))

    def spelt(self, target: Any) -> list[str]:
        # Rounded, or a label of 0 would come back as 1e-08.
        digits = 5 - math.floor(math.log10(self.std))
        return [f"{round(float(target) * self.std + self.mean, digits) + 0:.12g}"]

    def details(self, targets: NDArray[Any]) -> dict[str, str]:
        (low,), (high,) = self.spelt(targets.min()), self.spelt(targets.max())
        return {"labels": f"numbers from {low} to {high}"}


def labels_fault(
    classes: Classes | Scale, column: LabelColumn, targets: Targets, regression: bool | None
) -> str | None:
    """What looks like a mistake in the training file's labels. `regression` is the user's setting."""
    if isinstance(classes, Scale):
        return total_fault(column)
    is_settled = regression is False or classes.file or classes.groups
    return classes.fault(column.path, targets) or (None if is_settled else numbers_fault(column))


def squared_errors(outputs: Tensor, targets: Tensor) -> Tensor:
    """Each example's loss, from a table of one column."""
    return (outputs[:, 0] - targets).square()
