"""One flow, with or without classes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from onward import Loss
from onward.recipes.common.summaries import counted, if_any
from onward.recipes.glow.flow import flattened
from onward.recipes.glow.mode import Batch, Mode
from onward.recipes.glow.models import GlowModel
from onward.recipes.glow.pixels import bits_per_dimension, quantised, viewable
from onward.recipes.glow.requests import Latents, read_orders

_LARGEST_SIDE_IN_A_BIG_GRID = 64


class Single(Mode):
    def model(self) -> nn.Module:
        return GlowModel(self._facts.shapes[0], len(self._facts.classes), self._settings)

    def loss(self, model: Any, batch: Batch) -> Loss:
        (x,), labels = self._dequantised(batch), batch.get("label")
        encoded = model(x, labels)
        bits = bits_per_dimension(encoded.nats, x, self._settings.bits)
        terms, log = {"image": bits.sum()}, {"bits_per_dim": bits.mean()}
        if labels is not None:
            logits = model.classify(encoded).float()
            class_bits = cross_entropy(logits, labels, reduction="none") / math.log(2)
            terms["label"] = self._settings.label_weight * class_bits.sum()
            log |= {
                "class_bits": class_bits.mean(),
                "class_error": (logits.argmax(1) != labels).float().mean(),
            }
        return Loss(terms, {name: value.detach() for name, value in log.items()})

    def sample(self, model: Any) -> dict[str, Tensor]:
        side = 10 if max(self._facts.shapes[0][1:]) <= _LARGEST_SIDE_IN_A_BIG_GRID else 4
        device, classes = next(model.parameters()).device, len(self._facts.classes)
        noise = torch.randn(side * side, model.flow.size).to(device)
        labels = torch.arange(side, device=device).repeat(side) % classes if classes else None
        drawn = {
            t: model.decode(model.flow.unflattened(noise * t), labels) for t in self._settings.temperatures
        }
        return {f"temperature-{t:g}": viewable(quantised(x, self._settings.bits)) for t, x in drawn.items()}

    def inputs(self, path: Path) -> Any:
        match self._settings.chosen_action:
            case "decode":
                latents = Latents(path, size := math.prod(self._facts.shapes[self._domain]))
                self._settings.overview.add(
                    "input", f"{path.name}, {counted(len(latents), 'latent')} of {size:,} numbers"
                )
                return latents
            case "sample":
                orders, headings = read_orders(path, self._settings.encoding, self._facts)
                self._settings.overview.add(
                    "input",
                    f"{path.name}, {counted(len(orders), 'sample')} to draw",
                    {"example": f"temperature {orders[0]['temperature']:g}"},
                    if_any(headings, "line", "of title or header"),
                )
                return orders
        return self._input_images(path, self._domain)[1]

    def predict(self, model: Any, batch: Batch) -> dict[str, Tensor | Sequence[Any]]:
        if "latent" in batch:
            return self._as_images(model.decode(model.flow.unflattened(batch["latent"])), batch)
        if (temperature := batch.get("temperature")) is not None:
            noise = (
                torch.randn(len(temperature), model.flow.size).to(temperature.device) * temperature[:, None]
            )
            return self._as_images(model.decode(model.flow.unflattened(noise), batch.get("label")), batch)
        # Latents are standardised without the class, so that they decode without one.
        encoded = model(*self._dequantised(batch, has_noise=False))
        columns: dict[str, Tensor | Sequence[Any]] = {"latent": flattened(encoded.standardised)}
        if classes := self._facts.classes:
            columns["class"] = [classes[number] for number in model.classify(encoded).argmax(1).tolist()]
        if not classes or "label" in batch:
            (x,) = self._dequantised(batch)
            columns["bits_per_dim"] = bits_per_dimension(
                model(x, batch.get("label")).nats, x, self._settings.bits
            )
        return columns | ({"name": batch["name"]} if "name" in batch else {})

    @property
    def _domain(self) -> int:
        return "ab".index(self._settings.side)
