"""Text classification and regression with a pretrained Hugging Face encoder or fixed word vectors.

`rows` reads texts and label cells from a table. `encoder` or `words` turns the texts into tokens, and
`examples` holds and pads them. The head is transformers' own or `lstm`, and `losses` scores the logits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, compress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field
from torch import Tensor, nn

from onward import Loss, OnwardError, Task
from onward.recipes.classify import losses
from onward.recipes.classify.encoder import Encoder, logits_and_embedding, output_layer
from onward.recipes.classify.examples import (
    Example,
    Examples,
    Tokens,
    TrainingExamples,
    pad_batch,
)
from onward.recipes.classify.holding_out import held_out_rows
from onward.recipes.classify.lstm import Context, LstmClassifier, LstmSettings
from onward.recipes.classify.rows import read_rows, read_texts
from onward.recipes.classify.words import WordVectors, word_names
from onward.recipes.common.classes import Classes, Targets, class_names
from onward.recipes.common.lora import Lora, checked_lora, with_lora_defaults
from onward.recipes.common.pretrained import token_names
from onward.recipes.common.regression import Scale, labels_fault
from onward.recipes.common.rows import LabelColumn, Rows
from onward.recipes.common.scores import multi_label_scores, single_label_scores
from onward.recipes.common.settings import FREE, Count, NotNegative, listed, switch, unused_if
from onward.recipes.common.stored import reading_saved
from onward.recipes.common.summaries import Checked, counted, if_any
from onward.recipes.common.tables import Column, TableSettings
from onward.toolkit import Vocabulary

# Not at the top of the export, where from_pretrained would take the LSTM's weights for a broken encoder's.
_LSTM_ENCODER = "encoder"
_OR_MULTI_LABEL = ", or set task.multi_label=true if a text can have any number of labels"
_FOR_CLASSES = ("labels", "groups", "multi_label", "class_weights", "threshold", "per_class")
_VALID_SIZE = 0.1
# Told apart from null, which asks for no validation, as it does in runs that were stored without valid_size.
_NOT_GIVEN: Any = "held out"

Source = Encoder | WordVectors


@dataclass
class Classify(Checked, Task, TableSettings):
    """Give a text, or a pair of texts, labels or a number, with a pretrained encoder or word vectors."""

    train: Path
    valid: Path | None = _NOT_GIVEN
    test: Path | None = None
    pretrained: str = field(default="distilbert/distilbert-base-uncased", metadata={"setting": "model"})
    vectors: Path | None = None
    lstm: Annotated[LstmSettings | None, BeforeValidator(switch)] = None
    text: Column | list[Column] = field(default="text", metadata=FREE)
    context: Context = "joined"
    label: Column = field(default="label", metadata=FREE)
    labels: Path | None = None
    groups: Path | None = None
    multi_label: bool | None = None
    class_weights: losses.Weighting = "none"
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.3
    max_length: Count | None = None
    per_class: bool = False
    embeddings: bool = field(default=False, metadata=FREE)
    lora: Lora = None
    regression: bool | None = None
    valid_size: NotNegative | None = None
    with_inputs: bool = field(default=True, metadata=FREE)

    def __post_init__(self) -> None:
        if self.valid is _NOT_GIVEN:
            self.valid, self.valid_size = None, _VALID_SIZE if self.valid_size is None else self.valid_size
        elif self.valid and self.valid_size == _VALID_SIZE:  # as `onward init` prints it
            self.valid_size = None
        self._text_columns = listed(self.text)
        if len(self._text_columns) not in (1, 2):
            raise OnwardError(f"task.text is {self.text}. Name one column, or two for pairs of texts.")
        if self.label in self._text_columns:
            raise OnwardError(f"task.text and task.label both name the column {self.label!r}. Change one.")
        if Path(self.pretrained).is_dir():
            self.pretrained = str(Path(self.pretrained).absolute())
        if (lstm := switch(self.lstm)) is not None or self.vectors:  # word vectors have no other head
            lstm = LstmSettings.model_validate(lstm or {})
        self.lstm, self.lora = lstm, checked_lora(self.lora)
        if self.lora and self.lstm:
            raise OnwardError("task.lora goes with the model's own head, not with task.lstm or task.vectors.")
        if self.context != "joined" and (len(self._text_columns) != 2 or not self.lstm):
            raise OnwardError(
                f"task.context is {self.context}, which needs the LSTM head and two columns. "
                "Set task.lstm=true and task.text=[CONTEXT,TEXT]."
            )
        self._found: tuple[Classes | Scale, Source] | None = None
        self._is_reopened = False

    def defaults(self) -> Mapping[str, Any]:
        usual = {
            "epochs": 3,
            "batch_size": 32,
            "optimizer": {"lr": 5e-5, "weight_decay": 0.01, "clip": 1.0},
            "schedule": {"name": "linear", "warmup": 0.1},
            "eval": {"best": "rmse" if self.regression else "f1_macro"},
        }
        return with_lora_defaults(usual) if self.lora else usual

    def data(self, split: str) -> Examples | None:
        if split == "train" or (split == "valid" and self.valid_size and not self.valid):
            return self._training.get(split)
        if not (path := {"valid": self.valid, "test": self.test}[split]):
            return None
        rows, classes, source = self._read(path), self._classes, self._source
        assert rows.labels
        targets = classes.targets(rows.labels, _OR_MULTI_LABEL)
        self._note(split, rows, tokens := self._tokens(rows.texts), targets)
        return Examples(*tokens, targets, classes.names, source.fingerprint)

    def inputs(self, path: Path) -> Examples:
        rows = read_texts(Path(path), self._text_columns, **self.table_options)
        self._note("input", rows, tokens := self._tokens(rows.texts), None)
        examples = Examples(*tokens, None, self._classes.names, self._source.fingerprint)
        examples.carried = rows.carried if self.with_inputs else None
        return examples

    def unused_fields(self) -> dict[str, str]:
        unused = {"pretrained": "task.vectors takes its place"} if self.vectors else {}
        if not (self._classes.multi_label if self.multi_label is None else self.multi_label):
            unused["threshold"] = "each text has one label"
        if self.valid and self.valid_size is not None:
            unused["valid_size"] = "task.valid names the validation data"
        return unused | unused_if(self.regression, _FOR_CLASSES, "task.regression is true")

    def lengths(self, dataset: Examples) -> Sequence[int]:
        lengths: list[int] = dataset.lengths.tolist()
        return lengths

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        pad_id, side = self._source.padding
        return pad_batch(examples, pad_id, "right" if self.lstm else side, with_lengths=bool(self.lstm))

    def model(self) -> nn.Module:
        classes, source = self._classes, self._source
        bias = torch.zeros(len(classes.names))
        if classes.multi_label and not self._is_reopened:
            # From zero, the first steps would go into learning that nearly every answer is no, and that
            # would drown what the rare classes' few examples say.
            bias = losses.log_odds(self._counts, len(self._training["train"]))
        if self.lstm:
            return LstmClassifier(source.network(), source.width, self.lstm, self.context, bias)
        assert isinstance(source, Encoder)
        return source.classifier(classes, bias, self.lora)

    def vocabularies(self, model: Any) -> list[Vocabulary]:
        encoder, head = (
            (model.body.encoder, model.classifier) if self.lstm else (model, output_layer(model)[1])
        )
        classes = Vocabulary("classes", [head], class_names, "task.labels sets their order.")
        outputs = [] if self.regression else [classes]
        if self.vectors:
            return [Vocabulary("words", [encoder], word_names), *outputs]
        names = partial(token_names, folders=("", f"{_LSTM_ENCODER}/"))
        cure = "Give the task.model that it was trained from."
        return [Vocabulary("tokens", [encoder.get_input_embeddings()], names, cure), *outputs]

    def loss(self, model: nn.Module, batch: Mapping[str, Any]) -> Loss:
        inputs = dict(batch)
        targets = inputs.pop("labels")
        logits = model(**inputs).logits.float()
        weights = None
        if model.training and not self.regression:
            weights = losses.class_weights_on(logits.device, self.class_weights, tuple(self._counts.tolist()))
        total = losses.example_losses(logits, targets, weights).sum()
        return Loss({"loss": total}, outputs={"logits": logits.detach(), "labels": targets})

    def metrics(self, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        if isinstance(scale := self._classes, Scale):
            return scale.scores(outputs["logits"][:, 0], outputs["labels"])
        decided, targets, names = self._decide(outputs["logits"]), outputs["labels"], self._classes.names
        if self._classes.multi_label:
            return multi_label_scores(decided, targets, names if self.per_class else ())
        return single_label_scores(decided, targets, len(names), names if self.per_class else ())

    def predict(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Tensor | Sequence[Any]]:
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        if self.embeddings:
            logits, embedding = model(**inputs) if self.lstm else logits_and_embedding(model, inputs)
        else:
            logits = model(**inputs).logits
        columns = self._answers(logits.detach().float().cpu())
        return columns | ({"embedding": embedding.detach().float()} if self.embeddings else {})

    def export(self, folder: Path) -> None:
        self._classes.export(folder)
        if isinstance(self._source, WordVectors):
            self._source.export(folder)
        elif self.lstm:
            self._source.export(folder / _LSTM_ENCODER)
        else:
            self._source.export(folder, self._classes, self.lora)

    def reopen(self, folder: Path) -> None:
        classes = (Scale if self.regression else Classes).reopen(folder)
        with reading_saved("words"):
            words = WordVectors.reopen(folder, self.max_length) if self.vectors else None
        name = str(folder / _LSTM_ENCODER if self.lstm else folder)
        name = self.pretrained if self.lora else name  # an adapter's export has no other weights
        self._found = classes, words or Encoder(name, self.max_length, self._is_pair, bool(self.lora))
        self._is_reopened = True

    def _answers(self, logits: Tensor) -> dict[str, Tensor | Sequence[Any]]:
        if isinstance(classes := self._classes, Scale):
            return {"label": classes.values(logits[:, 0])}
        names, decided = classes.names, self._decide(logits).tolist()
        columns: dict[str, Tensor | Sequence[Any]]
        if classes.multi_label:
            columns, chances = {"label": [list(compress(names, row)) for row in decided]}, logits.sigmoid()
        else:
            columns, chances = {"label": [names[index] for index in decided]}, logits.softmax(dim=1)
        return columns | {f"p/{name}": chances[:, index] for index, name in enumerate(names)}

    def _decide(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() > self.threshold if self._classes.multi_label else logits.argmax(dim=1)

    def _read(self, path: Path) -> Rows:
        return read_rows(Path(path), self._text_columns, self.label, **self.table_options)

    def _rows_of(self, path: Path, is_taken: NDArray[np.bool_]) -> Rows:
        return self._read(path).take(np.flatnonzero(is_taken).tolist())

    def _note(
        self,
        split: str,
        rows: Rows,
        parts: tuple[Tokens, Tokens | None],
        targets: Targets | None,
        origin: str = "",
    ) -> None:
        """Checks a tokenised split and notes what it holds. `origin` follows the count of its rows."""
        classes, source = self._classes, self._source
        ids = np.concatenate([part.arrays["input_ids"] for part in parts if part])
        counts = source.counts(ids, rows.texts, self._is_pair)
        longest = sum(int((part.lengths >= source.max_length).sum()) for part in parts if part)
        cut = if_any(longest, "text", f"cut at {source.max_length:,} tokens, or just that long")
        self.note_texts(
            split,
            f"{rows.path.name}, {counted(len(rows.texts[0]), 'row')}{origin}",
            [*rows.passed_over, *cut],
            [*rows.faults, counts.fault(rows.path, is_scored=targets is not None)],
            columns=rows.columns,
            **({} if targets is None else classes.details(targets)),
            tokens=str(counts),
            example=rows.describe(0, [] if targets is None else classes.spelt(targets[0])),
        )

    def _tokens(self, texts: list[list[str]]) -> tuple[Tokens, Tokens | None]:
        """The text, and its context if that is read apart."""
        if self.context == "joined":
            return Tokens(self._source.tokens(texts)), None
        return Tokens(self._source.tokens(texts[1:])), Tokens(self._source.tokens(texts[:1]))

    @cached_property
    def _training(self) -> dict[str, TrainingExamples]:
        """The splits of the training file."""
        rows = self._read(self.train)
        assert rows.labels
        classes = self._found[0] if self._found else self._find_classes(rows.labels)
        targets = classes.targets(rows.labels, _OR_MULTI_LABEL)  # first: a bad label needs no download
        self._found = classes, source = self._found or (classes, self._find_source(rows))
        fault = labels_fault(classes, rows.labels, targets, self.regression)
        rows = replace(rows, faults=[*rows.faults, fault])
        text, context = self._tokens(rows.texts)
        is_held = held_out_rows(rows.path, targets, 0 if self.valid else self.valid_size or 0)
        splits = {}
        for split, is_taken in ({"train": ~is_held} | ({"valid": is_held} if is_held.any() else {})).items():
            parts = (text.take(is_taken), context and context.take(is_taken))
            taken = rows.take(np.flatnonzero(is_taken).tolist())
            if split == "valid":
                taken, origin = replace(taken, passed_over=()), " held out of training (task.valid_size)"
            else:
                origin = f" of {len(targets):,}" * bool(is_held.any())
            self._note(split, taken, parts, targets[is_taken], origin)
            read = partial(self._rows_of, self.train, is_taken)
            splits[split] = TrainingExamples(*parts, targets[is_taken], classes, source.fingerprint, read)
        if self.valid_size and not self.valid and not is_held.any():
            cure = "Give task.valid, or a number of rows as task.valid_size."
            self.overview.add("valid", f"none, since {rows.path.name} has too few rows to spare. {cure}")
        return splits

    def _find_classes(self, column: LabelColumn) -> Classes | Scale:
        if self.regression:
            return Scale.find(column)
        listing = Path(self.labels) if self.labels else None
        classes = Classes.find(column, listing, self.multi_label, self.encoding)
        return classes.grouped(Path(self.groups), self.encoding) if self.groups else classes

    def _find_source(self, rows: Rows) -> Source:
        if self.vectors:
            return WordVectors.read(Path(self.vectors), chain(*rows.texts), self.max_length)
        return Encoder(self.pretrained, self.max_length, self._is_pair)

    @property
    def _classes_and_source(self) -> tuple[Classes | Scale, Source]:
        if not self._found:
            self.data("train")
        assert self._found
        return self._found

    @property
    def _classes(self) -> Classes | Scale:
        return self._classes_and_source[0]

    @property
    def _source(self) -> Source:
        return self._classes_and_source[1]

    @property
    def _is_pair(self) -> bool:
        return len(self._text_columns) == 2 and self.context == "joined"

    @cached_property
    def _counts(self) -> Tensor:
        classes, targets = self._classes, self._training["train"].targets
        assert isinstance(classes, Classes) and targets is not None
        return torch.tensor(classes.counts(targets), dtype=torch.float32)
