"""The `classify` recipe's settings, and the task that the trainer runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from onward.errors import OnwardError
from onward.recipes.classify import losses
from onward.recipes.classify.encoder import Encoder
from onward.recipes.classify.examples import Example, Examples, pad_batch
from onward.recipes.classify.labels import Classes
from onward.recipes.classify.rows import Column, Rows, read_rows
from onward.recipes.scores import multi_label_scores, single_label_scores
from onward.training.task import Loss, Task

# How the files are read is no part of a run's identity: the data's fingerprint covers the effect.
_READING = {"operational": True}


@dataclass
class Classify(Task):
    """Fine-tune a pretrained encoder to give a text, or a pair of texts, one label or several."""

    train: Path
    valid: Path | None = None
    test: Path | None = None
    pretrained: str = field(default="distilbert/distilbert-base-uncased", metadata={"setting": "model"})
    text: Column | list[Column] = field(default="text", metadata=_READING)
    label: Column = field(default="label", metadata=_READING)
    labels: Path | None = None
    multi_label: bool | None = None
    class_weights: losses.Weighting = "none"
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.3
    max_length: Annotated[int, Field(gt=0)] | None = None
    header: bool | None = field(default=None, metadata=_READING)
    separator: str | None = field(default=None, metadata=_READING)
    quoted: bool | None = field(default=None, metadata=_READING)
    encoding: str = field(default="utf-8", metadata=_READING)

    defaults: ClassVar[Mapping[str, Any]] = {
        "epochs": 3,
        "batch_size": 32,
        "optimizer": {"lr": 5e-5, "weight_decay": 0.01, "clip": 1.0},
        "schedule": {"name": "linear", "warmup": 0.1},
        "eval": {"best": "f1_macro"},
    }

    def __post_init__(self) -> None:
        self._text_columns = self.text if isinstance(self.text, list) else [self.text]
        if len(self._text_columns) not in (1, 2):
            raise OnwardError(f"task.text is {self.text}. Name one column, or two for pairs of texts.")
        if self.label in self._text_columns:
            raise OnwardError(f"task.text and task.label both name the column {self.label!r}. Change one.")
        if Path(self.pretrained).is_dir():
            self.pretrained = str(Path(self.pretrained).absolute())

    def data(self, split: str) -> Examples | None:
        if split == "train":
            return self._training[1]
        path = {"valid": self.valid, "test": self.test}[split]
        return self._examples(self._read(path), self._classes) if path else None

    def lengths(self, dataset: Examples) -> Sequence[int]:
        lengths: list[int] = dataset.lengths.tolist()
        return lengths

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        tokenizer = self._encoder.tokenizer
        return pad_batch(examples, tokenizer.pad_token_id, tokenizer.padding_side)

    def loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Loss:
        inputs = dict(batch)
        targets = inputs.pop("labels")
        logits = model(**inputs).logits.float()
        weights = losses.class_weights(self.class_weights, self._counts) if model.training else None
        total = losses.example_losses(logits, targets, weights).sum()
        return Loss({"loss": total}, outputs={"logits": logits.detach(), "labels": targets})

    def metrics(self, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        logits, targets = outputs["logits"], outputs["labels"]
        if self._classes.multi_label:
            return multi_label_scores(logits.sigmoid() > self.threshold, targets)
        return single_label_scores(logits.argmax(dim=1), targets, len(self._classes.names))

    def export(self, folder: Path) -> None:
        self._encoder.export(self._classes, folder)

    def model(self) -> nn.Module:
        bias = torch.zeros_like(self._counts)
        if self._classes.multi_label:
            # From zero, the first steps would go into learning that nearly every answer is no, and that
            # would drown what the rare classes' few examples say.
            bias = losses.log_odds(self._counts, len(self._training[1]))
        return self._encoder.classifier(self._classes, bias)

    def _read(self, path: Path) -> Rows:
        layout = {name: getattr(self, name) for name in ("header", "separator", "quoted", "encoding")}
        return read_rows(Path(path), self._text_columns, self.label, **layout)

    def _examples(self, rows: Rows, classes: Classes) -> Examples:
        targets = classes.targets(rows.labels)  # first, so that a bad label is told before any download
        return Examples(self._encoder.tokens(rows.texts), targets, len(classes.names))

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.pretrained, self.max_length, pairs=len(self._text_columns) == 2)

    @cached_property
    def _training(self) -> tuple[Classes, Examples]:
        rows = self._read(self.train)
        classes = Classes.find(rows.labels, Path(self.labels) if self.labels else None, self.multi_label)
        return classes, self._examples(rows, classes)

    @property
    def _classes(self) -> Classes:
        return self._training[0]

    @cached_property
    def _counts(self) -> Tensor:
        return torch.tensor(self._classes.counts(self._training[1].targets), dtype=torch.float32)
