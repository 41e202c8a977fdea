"""scikit-learn's bundled digits: a run that needs no file and no network.

The small net has all that makes a resume hard: dropout, batch norm, augmentation and validation.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from onward import Loss, Task
from onward.recipes.common.settings import Count, NotNegative, Rate
from onward.recipes.common.summaries import Overview, counted, if_any
from onward.recipes.digits.images import SIDE, Images, read_images


@dataclass
class Digits(Task):
    """Classify scikit-learn's handwritten digits with a small convolutional net."""

    width: Count = 16
    dropout: Rate = 0.2
    noise: NotNegative = 0.05

    defaults: ClassVar[Mapping[str, Any]] = {
        "epochs": 20,
        "batch_size": 64,
        "optimizer": {"lr": 3e-3, "clip": 1.0},
        "schedule": {"warmup": 20},
        "eval": {"every": 50, "best": "accuracy"},
    }

    def __post_init__(self) -> None:
        self._overview = Overview()

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(1, self.width, 3, padding=1),
            nn.BatchNorm2d(self.width),
            nn.ReLU(),
            nn.Conv2d(self.width, 2 * self.width, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(self.dropout),
            nn.Linear(2 * self.width * (SIDE // 2) ** 2, 10),
        )

    def data(self, split: str) -> Images | None:
        if split == "test":
            return None
        images = Images(split, self.noise)
        self._overview.add(
            split,
            f"scikit-learn's digits, {counted(len(images), 'image')} of {SIDE} by {SIDE} pixels, "
            f"{len(set(images.labels))} classes",
            {"example": images.describe(0) if split == "train" else ""},
        )
        return images

    def summary(self) -> str:
        return self._overview.summary()

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Loss:
        images, labels = batch
        logits = model(images).float()
        accuracy = (logits.argmax(dim=1) == labels).float().mean()
        return Loss(
            {"loss": nn.functional.cross_entropy(logits, labels, reduction="sum")}, {"accuracy": accuracy}
        )

    def inputs(self, path: Path) -> Tensor:
        headings: list[int] = []
        images = read_images(path, headings)
        self._overview.add(
            "input",
            f"{Path(path).name}, {counted(len(images), 'image')}",
            passed_over=if_any(len(headings), "line", "of title or header"),
        )
        return images

    def predict(self, model: nn.Module, batch: Tensor) -> dict[str, Tensor]:
        probability, digit = model(batch).float().softmax(dim=1).max(dim=1)
        return {"digit": digit, "probability": probability}
