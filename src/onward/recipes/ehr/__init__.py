"""Med-BERT on patients' diagnosis codes. With labels it fine-tunes, and without them it pre-trains.

`events` (with `columns`) or `pickles` reads a file into `histories`. `cohort` labels and splits them.
`blueprint` holds the vocabulary and the sizes, `examples` encodes, masks and pads, and `objectives` scores.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from onward import Loss, OnwardError, Task
from onward.recipes.common.settings import unused_if
from onward.recipes.common.stored import read_facts
from onward.recipes.ehr import objectives
from onward.recipes.ehr.blueprint import PAD, Blueprint, shares
from onward.recipes.ehr.cohort import read_histories, read_splits, read_to_score
from onward.recipes.ehr.examples import (
    Example,
    Examples,
    Finish,
    Masking,
    pad_batch,
    with_label,
    with_next_visit,
    with_patient,
)
from onward.recipes.ehr.histories import Histories
from onward.recipes.ehr.pickles import has_labels, is_pickle
from onward.recipes.ehr.settings import EhrSettings
from onward.recipes.ehr.summary import add_patients
from onward.toolkit import Vocabulary, json_list, load_weights, say

_FINE_TUNING_LENGTH = 64
_FOR_PRETRAINING = ("mask_rate", "redraw_masks", "long_stay")
_FOR_EVENTS = ("code", "date", "discharge", "visit", "order", "date_format", "admissions")


@dataclass
class Ehr(EhrSettings, Task):
    """Med-BERT: pre-train on patients' diagnosis codes, or fine-tune for an outcome."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._reopened: Blueprint | None = None

    def defaults(self) -> dict[str, Any]:
        groups = [{"match": ["*.bias", "*LayerNorm*"], "weight_decay": 0}]
        optimizer = {"lr": 5e-5, "eps": 1e-6, "weight_decay": 0.01, "clip": 1.0, "groups": groups}
        if not (self.outcome or self.labels or has_labels(Path(self.train))):
            return {"epochs": 20, "optimizer": optimizer, "schedule": {"name": "linear", "warmup": 0.01}}
        is_validated = self.valid or not (self.test or (self.held_out and not self.held_out[0]))
        stopping = {"eval": {"best": "roc_auc", "patience": 20}} if is_validated else {}
        return {"epochs": 500, "batch_size": 100, "optimizer": optimizer | {"lr": 1e-5}, **stopping}

    def data(self, split: str) -> Examples | None:
        is_apart = self._reopened and split != "train" and split in self.split_files
        if (histories := read_to_score(self, split) if is_apart else self._splits.get(split)) is None:
            return None
        blueprint = self._blueprint
        if blueprint.is_classifier != (histories.labels is not None):
            raise OnwardError("Score a fine-tuned model with labels, and a pre-trained one without them.")
        redraw = self.redraw_masks if split == "train" else 0
        masking = Masking(self.mask_rate, redraw, self.long_stay, len(blueprint.vocabulary))
        return self._examples(split, histories, with_label if blueprint.is_classifier else masking)

    def inputs(self, path: Path) -> Examples:
        return self._examples("input", read_histories(Path(path), self), with_patient)

    def unused_fields(self) -> Mapping[str, str]:
        """Only the training data tells. A trained model may be given a table, whatever it was trained on."""
        if self._reopened or "_splits" not in vars(self):
            return {}
        train, pickled = self._splits["train"], list(map(is_pickle, self.split_files.values()))
        reads_no_table = all(pickled) and not self.labels
        return (
            {"compile": "the recipe calls the parts of its model, and never the whole"}
            | unused_if(train.stays is None, ["long_stay"], "task.train has no discharge dates")
            | unused_if(train.labels is not None, _FOR_PRETRAINING, "the run has labels, so it fine-tunes")
            | unused_if(train.labels is None, ["head"], "the run has no labels, so it pre-trains")
            | unused_if(not self.train_size, ["train_seed"], "task.train_size is not set")
            | unused_if(not self.labels, ["label"], "it names a column of task.labels, which is not set")
            | unused_if(all(pickled), _FOR_EVENTS, "pickled records are already in order")
            | unused_if(not any(pickled), ["types"], "task.train is a table, not pickled records")
            | unused_if(reads_no_table, ["patient", *self.table_options], "only pickled records are read")
        )

    def lengths(self, dataset: Examples) -> Sequence[int]:
        lengths: list[int] = (dataset.lengths + self._reads_next_visit).tolist()
        return lengths

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        return pad_batch(list(map(with_next_visit, examples)) if self._reads_next_visit else examples)

    def model(self) -> nn.Module:
        return self._blueprint.model(self.dropout)

    def initialize(self, model: nn.Module, batch: Any) -> None:
        """Here and not in `model`, so that a restart does not need the pre-trained weights."""
        if source := self._source:
            only = ["bert.*"] if self._blueprint.is_classifier or source.is_classifier else []
            load_weights(model, str(self.pretrained), only)
            for split, histories in self._splits.items():
                if split != "train" and (seen := source.may_have_seen(histories)):
                    say(
                        f"Warning: task.pretrained may have trained on {seen:,} of the {split} patients, "
                        "which would flatter the scores. Hold out the same patients in both runs."
                    )
        if self._reads_next_visit and (labels := self._splits["train"].labels) is not None:
            objectives.start_at_base_rate(model, float(labels.mean()))
        parameters = sum(parameter.numel() for parameter in model.parameters())
        say(f"{len(self._blueprint.vocabulary):,} ids in the vocabulary, {parameters:,} parameters")

    def vocabularies(self, model: Any) -> list[Vocabulary]:
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
        cure = "To keep its codes, give it as task.pretrained in place of init.from."
        return [Vocabulary("codes", layers, json_list("ehr.json", "vocabulary"), cure)]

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
        self._reopened = read_facts(folder, "ehr", Blueprint)

    def _examples(self, split: str, histories: Histories, finish: Finish) -> Examples:
        blueprint = self._blueprint
        usual = _FINE_TUNING_LENGTH if blueprint.is_classifier else blueprint.positions
        length = min(self.max_length or usual, blueprint.positions - self._reads_next_visit)
        examples = Examples(histories, blueprint, length, finish, is_warm=bool(self.pretrained))
        add_patients(
            self.overview, split, examples, blueprint, split != "input" and split not in self.split_files
        )
        return examples

    @property
    def _reads_next_visit(self) -> bool:
        return self.head == "next_visit" and self._blueprint.is_classifier

    @cached_property
    def _source(self) -> Blueprint | None:
        if not self.pretrained:
            return None
        return read_facts(self.pretrained, "ehr", Blueprint, f"task.pretrained ({self.pretrained})")

    @cached_property
    def _splits(self) -> dict[str, Histories]:
        return read_splits(self, shares(self, self._reopened or self._source))

    @cached_property
    def _built(self) -> Blueprint:
        train = self._splits["train"]
        return self._source.adapted(self, train) if self._source else Blueprint.new(self, train)

    @property
    def _blueprint(self) -> Blueprint:
        return self._reopened or self._built
