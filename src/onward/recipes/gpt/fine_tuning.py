"""The modes that fine-tune a language model on a table: classification, entailment, similarity and choice."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from onward import Loss, OnwardError, Task
from onward.recipes.common.cache import Arrays
from onward.recipes.common.classes import Classes, Targets, class_names
from onward.recipes.common.regression import Scale, labels_fault, squared_errors
from onward.recipes.common.rows import LabelColumn, Rows
from onward.recipes.common.scores import single_label_scores
from onward.recipes.common.summaries import counted, if_any
from onward.recipes.gpt.backbone import Backbone, tokens_of
from onward.recipes.gpt.head import HEAD, WithHead
from onward.recipes.gpt.rows import read_rows, split_rows
from onward.recipes.gpt.sequences import Example, Examples, Layout, TrainingFileExamples, pad_batch, tokenised
from onward.recipes.gpt.settings import GptSettings
from onward.toolkit import Vocabulary

_HEAD_DROPOUT = 0.1


class FineTuning(Task):
    """Fine-tune a language model on a table, with a head that classifies, chooses or gives a number."""

    def __init__(self, settings: GptSettings) -> None:
        self._settings = settings

    def defaults(self) -> Mapping[str, Any]:
        return {
            "epochs": 3,
            "batch_size": 32,
            "optimizer": {"lr": 6.25e-5, "weight_decay": 0.01, "clip": 1.0},
            "schedule": {"name": "linear", "warmup": 0.002},
            "eval": {"best": "rmse" if self._settings.regression else "accuracy"},
        }

    def data(self, split: str) -> Examples | None:
        settings = self._settings
        if path := {"valid": settings.valid, "test": settings.test}.get(split):
            return self._whole(split, read_rows(Path(path), settings, is_labelled=True))
        if split == "test":
            return None
        rows = self._training_rows
        splits = split_rows(len(rows.texts[0]), settings)
        if (chosen := splits.get(split)) is None:
            return None
        tokens, targets = self._training
        spare = len(rows.texts[0]) - sum(map(len, splits.values())) if split == "train" else 0
        self._note(split, rows, chosen, tokens, targets, spare)
        return TrainingFileExamples(tokens, chosen, targets, rows, self._classes, self._backbone.fingerprint)

    def inputs(self, path: Path) -> Examples:
        rows = read_rows(path, self._settings, is_labelled=False)
        examples = self._whole("input", rows)
        examples.carried = rows.carried if self._settings.with_inputs else None
        return examples

    def lengths(self, dataset: Examples) -> Sequence[int]:
        lengths: list[int] = dataset.lengths.tolist()
        return lengths

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        return pad_batch(examples)

    def counts(self, batch: Mapping[str, Tensor]) -> dict[str, int]:
        return {"lm": len(batch["lengths"])} if self._settings.lm_weight else {}

    def model(self) -> nn.Module:
        settings = self._settings
        classes = None if settings.choices else len(self._classes.names)
        dropout = _HEAD_DROPOUT if settings.dropout is None else settings.dropout
        backbone = self._backbone
        model = WithHead(backbone.build(settings.transfer), backbone.markers, classes, dropout)
        if settings.lora:
            model.add_lora(settings.lora, backbone.markers, [ids[-1] for ids in backbone.encode([*"#|="])])
        return model

    def vocabularies(self, model: WithHead) -> list[Vocabulary]:
        head = None if self._settings.choices or self._settings.regression else model.head  # no classes
        classes = Vocabulary("classes", [head], class_names, "task.labels sets their order.")
        return [tokens_of(*model.token_layers()), classes]

    def loss(self, model: WithHead, batch: Mapping[str, Tensor]) -> Loss:
        weight = self._settings.lm_weight if model.training else 0  # scores are of the task alone
        logits, hidden = model(batch["tokens"], batch["lengths"])
        targets = batch["targets"]
        if self._settings.regression:
            terms, guesses = {"task": squared_errors(logits, targets).sum()}, logits[:, 0].detach()
        else:
            terms, guesses = {"task": cross_entropy(logits, targets, reduction="sum")}, logits.argmax(1)
        terms |= {"lm": weight * model.lm_loss(hidden, batch)} if weight else {}
        return Loss(terms, outputs={"guesses": guesses, "targets": targets})

    def metrics(self, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        if isinstance(scale := self._classes, Scale):
            return scale.scores(outputs["guesses"], outputs["targets"])
        names = self._classes.names
        named = names if self._settings.per_class else ()
        scores = single_label_scores(outputs["guesses"], outputs["targets"], len(names), named)
        return {name: score for name, score in scores.items() if name not in ("f1_micro", "f1_weighted")}

    def predict(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor | Sequence[Any]]:
        settings = self._settings
        model.train(bool(settings.passes))
        logits = torch.stack(
            [model(batch["tokens"], batch["lengths"])[0] for _ in range(settings.passes or 1)]
        ).cpu()
        model.eval()
        if isinstance(classes := self._classes, Scale):
            values = classes.values(logits[..., 0])
            spread = {"std": values.std(0, correction=0)} if settings.passes else {}
            return {"index": batch["rows"], "prediction": values.mean(0), **spread}
        names = range(len(settings.choices)) if settings.choices and not classes.file else classes.names
        chances = logits.softmax(2)
        columns: dict[str, Tensor | Sequence[Any]] = {
            "index": batch["rows"],
            "prediction": [names[index] for index in chances.mean(0).argmax(1).tolist()],
        }
        details = (
            {"logit": logits.mean(0), "p": chances.mean(0)}
            if settings.probabilities or settings.passes
            else {}
        )
        details |= {"std": chances.std(0, correction=0)} if settings.passes else {}
        return columns | {
            f"{kind}/{name}": values[:, i] for kind, values in details.items() for i, name in enumerate(names)
        }

    def export(self, folder: Path) -> None:
        self._classes.export(folder)
        self._backbone.export(folder, self._settings.lora, HEAD)
        # transformers cannot load this head. With no labels it builds none, where it would make up two.
        config = json.loads((file := folder / "config.json").read_bytes()) | {"id2label": {}, "label2id": {}}
        file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")

    def reopen(self, folder: Path) -> None:
        self._classes = (Scale if self._settings.regression else Classes).reopen(folder)
        self._backbone = Backbone.reopened(folder, self._settings)

    def _prepared(self, rows: Rows) -> tuple[Arrays, Targets | None]:
        targets = self._classes.targets(rows.labels) if rows.labels else None  # before any download
        return tokenised(rows.texts, self._backbone, self._layout), targets

    def _whole(self, split: str, rows: Rows) -> Examples:
        (tokens, targets), every_row = self._prepared(rows), np.arange(len(rows.texts[0]))
        self._note(split, rows, every_row, tokens, targets)
        return Examples(tokens, every_row, targets)

    def _note(
        self,
        split: str,
        rows: Rows,
        chosen: NDArray[Any],
        tokens: Arrays,
        targets: Targets | None,
        spare: int = 0,
    ) -> None:
        """Checks the `chosen` rows of a table, and notes what they hold."""
        is_chosen = np.isin(np.arange(total := len(rows.texts[0])), chosen)
        counts = self._backbone.counts(tokens["tokens"][is_chosen.repeat(tokens["lengths"].sum(1))])
        faults = [*rows.faults, counts.fault(rows.path, is_scored=targets is not None)]
        if split == "train" and rows.labels and targets is not None:
            faults.append(labels_fault(self._classes, rows.labels, targets, self._settings.regression))
        layout, first = self._layout, int(chosen[0])
        longest = int(layout.reach_the_limit(tokens)[chosen].sum())
        cut = if_any(longest, "row", f"with a text cut at {layout.longest_text:,} tokens, or just that long")
        part = f"{len(chosen):,} of " if len(chosen) < total else ""
        self._settings.note_texts(
            split,
            f"{rows.path.name}, {part}{counted(total, 'row')}",
            [*rows.passed_over, *if_any(spare, "row", "beyond task.train_size"), *cut],
            faults,
            columns=rows.columns,
            **({} if targets is None else self._classes.details(targets[chosen])),
            tokens=str(counts),
            example=rows.describe(first, [] if targets is None else self._classes.spelt(targets[first])),
        )

    @property
    def _layout(self) -> Layout:
        settings, backbone = self._settings, self._backbone
        return Layout(settings.mode, backbone.markers, backbone.context(settings.context), settings.delimiter)

    @cached_property
    def _training_rows(self) -> Rows:
        return read_rows(self._settings.training_files[0], self._settings, is_labelled=True)

    @cached_property
    def _training(self) -> tuple[Arrays, Targets | None]:
        return self._prepared(self._training_rows)

    @cached_property
    def _classes(self) -> Classes | Scale:
        settings, column = self._settings, self._training_rows.labels
        assert column is not None
        if settings.regression:
            return Scale.find(column)
        listing = Path(settings.labels) if settings.labels else None
        classes = Classes.find(column, listing, multi_label=False, encoding=settings.encoding)
        if settings.choices:
            _check_one_label_a_choice(classes, column, len(settings.choices))
        return classes

    @cached_property
    def _backbone(self) -> Backbone:
        assert self._settings.pretrained
        return Backbone.pretrained(self._settings.pretrained, self._settings.dropout)


def _check_one_label_a_choice(classes: Classes, column: LabelColumn, choices: int) -> None:
    """Numbers and letters have an order of their own, so it does not matter whether they count from 0."""
    orders = [[str(n) for n in range(first, first + choices)] for first in (0, 1)] + [
        [*ascii_lowercase[:choices]]
    ]
    if len(classes.names) != choices or not (
        classes.file or [name.lower() for name in classes.names] in orders
    ):
        raise OnwardError(
            f"{classes.file or column.path} has the labels {', '.join(classes.names[:10])}, and there are "
            f"{choices} choices. Give the right choice's number or letter, or list a label for each "
            "choice, in their order, in a file given as task.labels."
        )
