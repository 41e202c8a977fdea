"""DUAL-GLOW: a target given an observed image or volume, and a label if there is one."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from onward import Loss
from onward.recipes.glow.data import Examples
from onward.recipes.glow.mode import Batch, Mode
from onward.recipes.glow.models import DualGlow, label_vectors
from onward.recipes.glow.pixels import bits_per_dimension


class Conditional(Mode):
    def model(self) -> nn.Module:
        return DualGlow(self._facts.shapes, len(self._facts.classes), self._settings)

    def loss(self, model: Any, batch: Batch) -> Loss:
        settings, images, labels = self._settings, self._dequantised(batch), batch.get("label")
        given, wanted = model(*images, labels)
        bits = {
            "target": bits_per_dimension(wanted.nats, images[1], settings.bits),
            "observed": bits_per_dimension(given.nats, images[0], settings.bits),
        }
        if labels is not None:
            bits["label"] = self._label_error(model.read_label(wanted).float(), labels) / math.log(2)
        weights = {"target": 1, "observed": settings.observed_weight, "label": settings.label_weight}
        return Loss(
            {name: weights[name] * values.sum() for name, values in bits.items()},
            {f"bits_{name}": values.detach().mean() for name, values in bits.items()},
        )

    def sample(self, model: Any) -> dict[str, Tensor]:
        batch = self._examples_to_show(model)
        (given, true), (x, _) = batch["images"], self._dequantised(batch, has_noise=False)
        return {
            f"temperature-{t:g}": self._side_by_side(given, model.predict(x, batch.get("label"), t), true)
            for t in self._settings.temperatures
        }

    def inputs(self, path: Path) -> Examples:
        aligned, examples = self._input_images(path, 0)
        if self._settings.condition:
            aligned.required_labels("give them as task.input_labels")
        return examples

    def predict(self, model: Any, batch: Batch) -> dict[str, Tensor | Sequence[Any]]:
        (x,) = self._dequantised(batch, has_noise=False)
        return self._as_images(model.predict(x, batch.get("label"), self._settings.temperature), batch)

    def _label_error(self, guess: Tensor, labels: Tensor) -> Tensor:
        if (kind := self._settings.chosen_label_loss) == "softmax":
            return functional.cross_entropy(guess, labels, reduction="none")
        true = label_vectors(labels, len(self._facts.classes)).float()
        if kind == "sigmoid":
            return functional.binary_cross_entropy_with_logits(guess, true, reduction="none").sum(1)
        return ((guess - true).abs() if kind == "l1" else (guess - true).square()).sum(1)
