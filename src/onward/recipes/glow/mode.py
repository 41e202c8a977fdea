"""What the modes share: the data, the first weights of actnorm, and the trainer's defaults."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from onward import Task
from onward.recipes.common.folders import files_of
from onward.recipes.common.stored import read_facts, write_facts
from onward.recipes.glow.convolutions import measuring
from onward.recipes.glow.data import Aligned, Examples, Facts, split_rows
from onward.recipes.glow.pixels import dequantised, quantised, viewable
from onward.recipes.glow.settings import GlowSettings
from onward.recipes.glow.summary import add_images
from onward.toolkit import Vocabulary, json_list, say, to_device

Batch = Mapping[str, Any]
_PAIRS_SHOWN = 16


class Mode(Task):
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

    def _as_images(self, x: Tensor, batch: Batch) -> dict[str, Tensor | Sequence[Any]]:
        """Columns for `predict`."""
        return {"image": quantised(x, self._settings.bits)} | (
            {"name": batch["name"]} if "name" in batch else {}
        )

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
