"""The task that the trainer runs. With labels it fine-tunes, and without them it pre-trains."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from onward.errors import OnwardError
from onward.recipes.ehr import objectives
from onward.recipes.ehr.blueprint import HELD_OUT, PAD, UNKNOWN, Blueprint
from onward.recipes.ehr.cohort import read_histories, read_splits
from onward.recipes.ehr.examples import Example, Examples, Finish, masked, pad_batch
from onward.recipes.ehr.histories import Histories
from onward.recipes.ehr.settings import EhrSettings, listed
from onward.record.progress import say
from onward.seeds import generator, now
from onward.training.task import Loss, Task
from onward.training.warm_start.loading import warm_start
from onward.training.warm_start.settings import InitSettings

_FINE_TUNING_LENGTH = 64


@dataclass
class Ehr(Task, EhrSettings):
    """Med-BERT: pre-train on patients' diagnosis codes, or fine-tune for an outcome."""

    def __post_init__(self) -> None:
        self.outcome = [str(code) for code in listed(self.outcome)]
        if self.outcome and self.labels:
            raise OnwardError("task.outcome and task.labels both say what to predict. Set one to null.")
        if self.held_out and (self.valid or self.test):
            raise OnwardError(
                "task.held_out splits task.train, but there are other files too. Set it to null."
            )
        if self.held_out and sum(self.held_out) >= 1:
            raise OnwardError(
                "task.held_out leaves no patient to train on. Give shares that add up to under 1."
            )
        if self.pretrained and "://" not in str(self.pretrained):
            self.pretrained = os.path.abspath(os.path.expanduser(self.pretrained))
        self._reopened: Blueprint | None = None

    def defaults(self) -> dict[str, Any]:
        groups = [{"match": ["*.bias", "*LayerNorm*"], "weight_decay": 0}]
        optimizer = {"lr": 5e-5, "eps": 1e-6, "weight_decay": 0.01, "clip": 1.0, "groups": groups}
        if not (self.outcome or self.labels):
            return {"epochs": 20, "optimizer": optimizer, "schedule": {"name": "linear", "warmup": 0.01}}
        is_validated = self.valid or not (self.test or (self.held_out and not self.held_out[0]))
        stopping = {"eval": {"best": "roc_auc", "patience": 20}} if is_validated else {}
        return {"epochs": 500, "batch_size": 100, "optimizer": optimizer | {"lr": 1e-5}, **stopping}

    def data(self, split: str) -> Examples | None:
        if (histories := self._splits.get(split)) is None:
            return None
        if (labels := histories.labels) is not None and self._blueprint.is_classifier:
            return self._examples(histories, lambda index, _: {"label": int(labels[index])})
        if labels is not None or self._blueprint.is_classifier:
            raise OnwardError("Score a fine-tuned model with labels, and a pre-trained one without them.")
        return self._examples(histories, partial(self._for_pretraining, histories, split == "train"))

    def inputs(self, path: Path) -> Examples:
        histories = read_histories(Path(path), self)
        return self._examples(histories, lambda index, _: {"patient": histories.patients[index]})

    def lengths(self, dataset: Examples) -> Sequence[int]:
        lengths: list[int] = dataset.lengths.tolist()
        return lengths

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        return pad_batch(examples)

    def model(self) -> nn.Module:
        return self._blueprint.model(self.dropout)

    def initialize(self, model: nn.Module, batch: Any) -> None:
        """Here and not in `model`, so that a restart does not need the pre-trained weights."""
        if self.pretrained:
            only = ["bert.*"] if self._blueprint.is_classifier else []
            say(
                warm_start(
                    model, [InitSettings.model_validate({"from": self.pretrained, "only": only})]
                ).report
            )
        for split in ("train", "valid", "test"):
            if (examples := self.data(split)) is not None:
                say(f"{split}: {_summary(examples)}")
        parameters = sum(parameter.numel() for parameter in model.parameters())
        say(f"{len(self._blueprint.vocabulary):,} ids in the vocabulary, {parameters:,} parameters")

    def counts(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"masked_loss": (batch["targets"] != PAD).sum()} if "targets" in batch else {}

    def loss(self, model: nn.Module, batch: Mapping[str, Any]) -> Loss:
        return (objectives.outcome_loss if "label" in batch else objectives.pretraining_loss)(model, batch)

    def metrics(self, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        return objectives.scores(outputs)

    def predict(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
        return objectives.predictions(model, batch, self._blueprint.is_classifier)

    def export(self, folder: Path) -> None:
        self._blueprint.export(folder, self.dropout)

    def reopen(self, folder: Path) -> None:
        self._reopened = Blueprint.read(str(folder), "The model's folder")

    def _examples(self, histories: Histories, finish: Finish) -> Examples:
        blueprint = self._blueprint
        usual = _FINE_TUNING_LENGTH if blueprint.is_classifier else blueprint.positions
        return Examples(
            histories, blueprint.vocabulary, min(self.max_length or usual, blueprint.positions), finish
        )

    def _for_pretraining(self, histories: Histories, is_training: bool, index: int, codes: Tensor) -> Example:
        period = now().epoch // self.redraw_masks if is_training and self.redraw_masks else 0
        keyed = generator("mask", histories.patients[index], period)
        example = masked(codes, self.mask_rate, len(self._blueprint.vocabulary), keyed) | {
            "period": period + 1
        }
        if histories.stays is not None and self.long_stay is not None:
            example["long_stay"] = int(histories.stays[index] > self.long_stay)
        return example

    @cached_property
    def _source(self) -> Blueprint | None:
        return (
            Blueprint.read(self.pretrained, f"task.pretrained ({self.pretrained})")
            if self.pretrained
            else None
        )

    @cached_property
    def _splits(self) -> dict[str, Histories]:
        earlier = self._reopened or self._source
        return read_splits(self, self.held_out or (earlier.held_out if earlier else HELD_OUT))

    @cached_property
    def _built(self) -> Blueprint:
        train = self._splits["train"]
        return self._source.adapted(self, train) if self._source else Blueprint.new(self, train)

    @property
    def _blueprint(self) -> Blueprint:
        return self._reopened or self._built


def _summary(examples: Examples) -> str:
    histories = examples.histories
    parts = [
        f"{len(examples):,} patients",
        f"{len(examples.ids):,} codes ({(examples.ids == UNKNOWN).mean():.1%} unknown)",
        f"{(histories.lengths > examples.lengths).sum():,} histories cut",
    ]
    if histories.labels is not None:
        parts.append(f"{histories.labels.mean():.1%} with the outcome")
    elif histories.stays is None:
        parts.append("no discharge dates and so no stay task")
    return ", ".join(parts)
