"""The mode that classifies windows."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from onward import Loss, OnwardError
from onward.recipes.common.folders import natural_order, splits_as_classes
from onward.recipes.common.scores import ranking_scores, single_label_scores
from onward.recipes.common.summaries import class_counts, first_few, if_any
from onward.recipes.spectrogram.mode import Batch, Examples, Mode
from onward.recipes.spectrogram.model import Classifier
from onward.recipes.spectrogram.windows import Windows
from onward.toolkit import Vocabulary, json_list, suggestion

_BACKBONE_PACE = 0.1


class FineTuning(Mode):
    """Train a model to classify windows."""

    def defaults(self) -> Mapping[str, Any]:
        settings = self._settings
        groups = [{"match": "backbone", "lr_scale": _BACKBONE_PACE}] if settings.pretrained else []
        return {
            "steps": 1000,
            "batch_size": 64,
            "optimizer": {"lr": 1e-3, "clip": 1.0, "groups": groups},
            "schedule": {"name": "plateau", "metric": "train_loss", "patience": 3},
            "eval": {"every": 100}
            | ({} if settings.valid or settings.valid_size else {"best": "train_loss"}),
            **self._warm_start(only=["backbone"]),
        }

    def data(self, split: str) -> Examples | None:
        if (found := self._windows(split)) is None:
            return None
        members = self._settings.classes or {name: [name] for name in self._facts.classes}
        class_of = {
            label.casefold(): self._facts.classes.index(name)
            for name, own in members.items()
            for label in own
        }
        strange = [label for label in found.present_labels if label.casefold() not in class_of]
        if strange and (not self._settings.classes or strange == found.present_labels):
            raise OnwardError(
                f"The {split} data has the label {strange[0]!r}, which is no class. "
                f"{suggestion(strange[0], class_of)} A label is the name of a subfolder or of an event, and "
                "task.classes can leave some out."
            )
        windows = found.only(found.classes(class_of) >= 0)
        unlisted = if_any(len(found) - len(windows), "window", f"outside task.classes ({first_few(strange)})")
        windows, left_out = self._at_most_train_size(split, windows, windows.classes(class_of))
        classes = windows.classes(class_of)

        def labelled(index: int, spectrogram: Tensor) -> dict[str, Any]:
            recording = windows.recordings.traces[windows.table[index, 0]].recording
            return {"spectrogram": spectrogram, "class": classes[index], "recording": recording}

        examples = Examples(windows, self._facts, labelled)
        counts = class_counts(self._facts.classes, classes.tolist())
        self._add_to_overview(split, examples, counts, unlisted + left_out)
        return examples

    def model(self) -> nn.Module:
        return Classifier(self._design, self._settings.dropout, len(self._facts.classes), self._settings.pool)

    def vocabularies(self, model: Classifier) -> list[Vocabulary]:
        return [Vocabulary("classes", [model.classifier], json_list("spectrogram.json", "classes"))]

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        logits, _ = model(batch["spectrogram"])
        outputs = {"logits": logits.detach(), "classes": batch["class"], "recordings": batch["recording"]}
        return Loss({"loss": cross_entropy(logits, batch["class"], reduction="sum")}, outputs=outputs)

    def metrics(self, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        chances, classes = outputs["logits"].double().log_softmax(1), outputs["classes"]
        scores = self._scores(chances, classes)
        if self._settings.events or self._settings.annotations:
            return scores
        # A whole recording has one label, and is judged by its windows' mean log-probabilities.
        _, owners, counts = outputs["recordings"].unique(return_inverse=True, return_counts=True)
        means = (
            chances.new_zeros(len(counts), chances.shape[1]).index_add(0, owners, chances) / counts[:, None]
        )
        whole = self._scores(means.log_softmax(1), torch.zeros_like(counts).scatter(0, owners, classes))
        return scores | {f"recording_{name}": score for name, score in whole.items()}

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, Tensor | Sequence[Any]]:
        (logits, embedding), names = model(batch["spectrogram"]), self._facts.classes
        columns = {"embedding": embedding} if self._settings.embeddings else {}
        columns |= {"label": [names[number] for number in logits.argmax(1).tolist()], **self._places(batch)}
        return columns | {
            f"p/{name}": chances for name, chances in zip(names, logits.softmax(1).T, strict=True)
        }

    def _scores(self, chances: Tensor, classes: Tensor) -> dict[str, float]:
        names = self._facts.classes
        accuracy = single_label_scores(chances.argmax(1), classes, len(names))["accuracy"]
        scores = {"accuracy": accuracy, "roc_auc": ranking_scores(chances, classes)["roc_auc"]}
        for number, name in enumerate(names if self._settings.per_class else ()):
            against_the_rest = ranking_scores(chances[:, number], (classes == number).long())
            scores[f"roc_auc/{name}"] = against_the_rest["roc_auc"]
        return scores

    def _label_faults(self, training: Windows) -> list[str]:
        if training.are_events or self._settings.classes:
            return []
        entries = training.recordings.entries
        with_subfolders = {entry.root for entry in entries if entry.name.parent.name}
        return splits_as_classes(self._facts.classes, entries[0].root) + [
            f"{entry} lies beside the classes' subfolders, so it would make a class of its own. Move it into "
            "one, or list the classes in task.classes."
            for entry in entries
            if not entry.name.parent.name and entry.root in with_subfolders
        ]

    def _class_names(self, training: Windows) -> list[str]:
        present = {label.casefold(): label for label in training.present_labels}
        if not (given := self._settings.classes):
            if len(present) < 2:
                raise OnwardError(
                    "Fine-tuning needs two labels or more. Put each class in a "
                    "subfolder of task.train, or set task.annotations=true or task.events."
                )
            return sorted(present.values(), key=natural_order)
        listed = [label.casefold() for labels in given.values() for label in labels]
        if missing := next((label for label in listed if label not in present), None):
            raise OnwardError(
                f"task.classes lists {missing!r}, which no training window has. "
                + suggestion(missing, present.values())
            )
        if len(given) < 2 or len(set(listed)) < len(listed):
            raise OnwardError(
                "task.classes needs two classes or more, and each label in one: {rest: [T0], move: [T1, T2]}."
            )
        return sorted(given, key=natural_order)
