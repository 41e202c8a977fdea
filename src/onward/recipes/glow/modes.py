"""The task of each mode: one flow, a pair of flows, or one image given another."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import cross_entropy

from onward import Loss, OnwardError, Task
from onward.recipes.common.folders import files_of
from onward.recipes.common.stored import read_facts, write_facts
from onward.recipes.common.summaries import counted, if_any
from onward.recipes.glow.data import Aligned, Examples, Facts, split_rows
from onward.recipes.glow.layers import measuring
from onward.recipes.glow.models import DualGlow, Encoded, GlowModel, flattened, label_vectors
from onward.recipes.glow.pixels import bits_per_dimension, dequantised, quantised, viewable
from onward.recipes.glow.requests import Latents, read_orders
from onward.recipes.glow.settings import GlowSettings
from onward.recipes.glow.summary import add_images
from onward.toolkit import Vocabulary, json_list, say, to_device

Batch = Mapping[str, Any]
_PAIRS_SHOWN = 16

_LARGEST_SIDE_IN_A_BIG_GRID = 64


class Mode(Task):
    """Provide what the modes share: the data, the first weights of actnorm, and the trainer's defaults."""

    def __init__(self, settings: GlowSettings) -> None:
        self._settings = settings
        self._shown: Examples | None = None

    def defaults(self) -> Mapping[str, Any]:
        return {
            "epochs": 200,
            "batch_size": 64,
            "activation_checkpointing": True,
            "optimizer": {"name": "adamax", "lr": 1e-3},
            "schedule": {"warmup": "10epochs"},
            "ema": 0.999,
            "eval": {"best": ["loss", "train_loss"] if self._validates else "train_loss"},
            "samples": {"every": "50epochs", "at": ["1epoch", "10epochs"]},
        }

    def data(self, split: str) -> Examples | None:
        settings, facts = self._settings, self._facts
        if split != "train" and files_of(settings, split):
            aligned, rows = self._read(split, [channels == 3 for channels, *_ in facts.shapes]), None
        elif split == "test" or (rows := split_rows(self._training.domains[0], settings).get(split)) is None:
            return None
        else:
            aligned = self._training
        if rows is None and aligned.domains[0].fingerprint == facts.learnt_from:
            say(f"Warning: task.{split} holds the images of task.train, which flatters the scores.")
        for domain, images in enumerate(aligned.domains):
            facts.require_shape(images, domain)
        if settings.condition:
            aligned.required_labels(f"list a file of labels last in task.{split}")
        examples = Examples(aligned, facts, rows)
        add_images(self._settings.overview, split, aligned, examples, facts, settings)
        if split != "test":  # validation is asked for after training, and so is shown if there is any
            self._shown = examples
        return examples.augmented(settings.augment) if split == "train" else examples

    def initialize(self, model: nn.Module, batch: Batch) -> None:
        with measuring(model):
            self.loss(model, batch)

    def vocabularies(self, model: nn.Module) -> list[Vocabulary]:
        layers = [getattr(model, name, None) for name in ("of_class", "classifier", "of_label", "guess")]
        return [Vocabulary("classes", layers, json_list("glow.json", "classes"))]

    def export(self, folder: Path) -> None:
        write_facts(folder, "glow", self._facts)

    def reopen(self, folder: Path) -> None:
        self._facts = read_facts(folder, "glow", Facts)
        self._settings.fit_levels(self._facts.shapes[0][1:])

    def _dequantised(self, batch: Batch, has_noise: bool = True) -> list[Tensor]:
        return [dequantised(pixels, self._settings.bits, has_noise) for pixels in batch["images"]]

    def _input_images(self, path: Path, domain: int) -> tuple[Aligned, Examples]:
        settings, is_colour = self._settings, self._facts.shapes[domain][0] == 3
        labels = Path(settings.input_labels) if settings.input_labels else None
        aligned = Aligned.read([path], labels, "test", settings, [is_colour])
        self._facts.require_shape(aligned.domains[0], domain)
        names_no_class = set(aligned.labels or ()).isdisjoint(self._facts.classes)
        if settings.mode == "single" and not labels and names_no_class:  # folders, then, and not labels
            aligned = aligned._replace(labels=None)
        examples = Examples(aligned, self._facts)
        add_images(self._settings.overview, "input", aligned, examples, self._facts, settings)
        return aligned, examples

    def _as_images(self, x: Tensor) -> dict[str, Tensor | Sequence[Any]]:
        """Columns for `predict`."""
        return {"image": quantised(x, self._settings.bits)}

    def _examples_to_show(self, model: nn.Module) -> Batch:
        assert self._shown
        rows = torch.linspace(0, len(self._shown) - 1, min(_PAIRS_SHOWN, len(self._shown))).long().tolist()
        batch: Batch = to_device(
            self.collate([self._shown[row] for row in rows]), next(model.parameters()).device
        )
        return batch

    def _side_by_side(self, given: Tensor, made: Tensor, true: Tensor) -> Tensor:
        images = [viewable(pixels) for pixels in (given, quantised(made, self._settings.bits), true)]
        channels = max(each.shape[1] for each in images)
        strips = torch.cat([each.expand(-1, channels, -1, -1) for each in images], dim=3)
        return nn.functional.pad(strips, [1] * 4, value=0.5)

    @property
    def _validates(self) -> bool:
        return bool(self._settings.valid or self._settings.valid_size)

    def _read(self, split: str, colours: Sequence[bool | None]) -> Aligned:
        files, count = files_of(self._settings, split), self._settings.domains
        return Aligned.read(files[:count], next(iter(files[count:]), None), split, self._settings, colours)

    @cached_property
    def _training(self) -> Aligned:
        return self._read("train", [self._settings.colour] * self._settings.domains)

    @cached_property
    def _facts(self) -> Facts:
        return Facts.of(self._training, self._settings)


class Single(Mode):
    """Train one flow, with or without classes."""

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
            return self._as_images(model.decode(model.flow.unflattened(batch["latent"])))
        if (temperature := batch.get("temperature")) is not None:
            noise = (
                torch.randn(len(temperature), model.flow.size).to(temperature.device) * temperature[:, None]
            )
            return self._as_images(model.decode(model.flow.unflattened(noise), batch.get("label")))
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
        return columns

    @property
    def _domain(self) -> int:
        return "ab".index(self._settings.side)


class Paired(Single):
    """Train two flows on aligned images, with a loss that draws their latents together."""

    def defaults(self) -> Mapping[str, Any]:
        models = {name: {"best": f"loss_{name}"} if self._validates else {} for name in "ab"}
        return {**super().defaults(), "models": models}

    def model(self) -> nn.Module:
        first, second = self._facts.shapes
        if first != second:
            raise OnwardError("One side of task.train is grey and the other in colour. Set task.colour=true.")
        return nn.ModuleDict({name: GlowModel(first, 0, self._settings) for name in "ab"})

    def loss(self, model: Any, batch: Batch) -> Loss:
        settings, images = self._settings, dict(zip("ab", self._dequantised(batch), strict=True))
        encoded = {name: model[name](x) for name, x in images.items()}
        error = self._latent_error(model, encoded, images["b"])
        # An error that is only logged is free to overflow, and 0 times infinity would be NaN.
        tie = settings.latent_weight * error if settings.latent_weight else error.new_zeros(len(error))
        terms, log = {}, {"latent_error": error}
        for name, x in images.items():
            bits = bits_per_dimension(encoded[name].nats, x, settings.bits)
            terms[name] = settings.bits_weight * bits.sum()
            log |= {f"bits_{name}": bits, f"loss_{name}": settings.bits_weight * bits + tie}
        return Loss(
            terms | {"latent": tie.sum()}, {name: values.detach().mean() for name, values in log.items()}
        )

    def sample(self, model: Any) -> dict[str, Tensor]:
        samples = {
            f"{name}-{key}": grid for name in "ab" for key, grid in Single.sample(self, model[name]).items()
        }
        batch = self._examples_to_show(model)
        pixels, images = batch["images"], self._dequantised(batch, has_noise=False)
        for start, end in ((0, 1), (1, 0)):
            made = _translated(model, "ab"[start], images[start])
            samples[f"{'ab'[start]}-to-{'ab'[end]}"] = self._side_by_side(pixels[start], made, pixels[end])
        return samples

    def predict(self, model: Any, batch: Batch) -> dict[str, Tensor | Sequence[Any]]:
        if self._settings.chosen_action != "translate":
            return super().predict(model[self._settings.side], batch)
        return self._as_images(
            _translated(model, self._settings.side, *self._dequantised(batch, has_noise=False))
        )

    def _latent_error(self, model: Any, encoded: Mapping[str, Encoded], b: Tensor) -> Tensor:
        kind = self._settings.latent_loss
        if kind in ("top", "all"):
            ours, theirs = (
                flattened(each.standardised[-1 if kind == "top" else 0 :]) for each in encoded.values()
            )
            return (ours - theirs).square().mean(1)
        difference: Tensor = (model["b"].decode(encoded["a"].standardised) - b).flatten(1)
        return (difference.abs() if kind == "l1" else difference.square()).mean(1)


def _translated(model: Any, side: str, x: Tensor) -> Tensor:
    made: Tensor = model["b" if side == "a" else "a"].decode(model[side](x).standardised)
    return made


class Conditional(Mode):
    """Train DUAL-GLOW: a target given an observed image or volume, and a label if there is one."""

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
        return self._as_images(model.predict(x, batch.get("label"), self._settings.temperature))

    def _label_error(self, guess: Tensor, labels: Tensor) -> Tensor:
        if (kind := self._settings.chosen_label_loss) == "softmax":
            return functional.cross_entropy(guess, labels, reduction="none")
        true = label_vectors(labels, len(self._facts.classes)).float()
        if kind == "sigmoid":
            return functional.binary_cross_entropy_with_logits(guess, true, reduction="none").sum(1)
        return ((guess - true).abs() if kind == "l1" else (guess - true).square()).sum(1)
