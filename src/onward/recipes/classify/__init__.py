"""Text classification with a pretrained Hugging Face encoder or fixed word vectors.

`rows` reads texts and label cells from a table. `encoder` or `words` turns the texts into tokens, and
`examples` holds and pads them. The head is transformers' own or `lstm`, and `losses` scores the logits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, compress
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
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
    classes_in,
    pad_batch,
)
from onward.recipes.classify.lstm import Context, LstmClassifier, LstmSettings
from onward.recipes.classify.rows import read_rows, read_texts
from onward.recipes.classify.words import WordVectors, word_names
from onward.recipes.common.classes import Classes, Targets, class_names
from onward.recipes.common.pretrained import token_names
from onward.recipes.common.rows import Rows
from onward.recipes.common.scores import multi_label_scores, single_label_scores
from onward.recipes.common.settings import FREE, Count, listed, switch
from onward.recipes.common.stored import reading_saved
from onward.recipes.common.summaries import Checked, counted, if_any
from onward.recipes.common.tables import Column, TableSettings
from onward.toolkit import Vocabulary

# Not at the top of the export, where from_pretrained would take the LSTM's weights for a broken encoder's.
_LSTM_ENCODER = "encoder"
_OR_MULTI_LABEL = ", or set task.multi_label=true if a text can have any number of labels"

Source = Encoder | WordVectors


@dataclass
class Classify(Checked, Task, TableSettings):
    """Give a text, or a pair of texts, one label or several, with a pretrained encoder or word vectors."""

    train: Path
    valid: Path | None = None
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

    defaults: ClassVar[Mapping[str, Any]] = {
        "epochs": 3,
        "batch_size": 32,
        "optimizer": {"lr": 5e-5, "weight_decay": 0.01, "clip": 1.0},
        "schedule": {"name": "linear", "warmup": 0.1},
        "eval": {"best": "f1_macro"},
    }

    def __post_init__(self) -> None:
        self._text_columns = listed(self.text)
        if len(self._text_columns) not in (1, 2):
            raise OnwardError(f"task.text is {self.text}. Name one column, or two for pairs of texts.")
        if self.label in self._text_columns:
            raise OnwardError(f"task.text and task.label both name the column {self.label!r}. Change one.")
        if Path(self.pretrained).is_dir():
            self.pretrained = str(Path(self.pretrained).absolute())
        if (lstm := switch(self.lstm)) is not None or self.vectors:  # word vectors have no other head
            lstm = LstmSettings.model_validate(lstm or {})
        self.lstm = lstm
        if self.context != "joined" and (len(self._text_columns) != 2 or not self.lstm):
            raise OnwardError(
                f"task.context is {self.context}, which needs the LSTM head and two columns. "
                "Set task.lstm=true and task.text=[CONTEXT,TEXT]."
            )
        self._reopened: tuple[Classes, Source] | None = None

    def data(self, split: str) -> Examples | None:
        if split == "train":
            return self._training[2]
        if not (path := {"valid": self.valid, "test": self.test}[split]):
            return None
        rows, classes, source = self._read(path), self._classes, self._source
        assert rows.labels
        targets = classes.targets(rows.labels, _OR_MULTI_LABEL)
        tokens = self._prepare(split, rows, source, classes, targets)
        return Examples(*tokens, targets, classes.names, source.fingerprint)

    def inputs(self, path: Path) -> Examples:
        rows = read_texts(Path(path), self._text_columns, **self.table_options)
        tokens = self._prepare("input", rows, self._source, self._classes, None)
        return Examples(*tokens, None, self._classes.names, self._source.fingerprint)

    def unused_fields(self) -> dict[str, str]:
        unused = {"pretrained": "task.vectors takes its place"} if self.vectors else {}
        if not (self._classes.multi_label if self.multi_label is None else self.multi_label):
            unused["threshold"] = "each text has one label"
        return unused

    def lengths(self, dataset: Examples) -> Sequence[int]:
        lengths: list[int] = dataset.lengths.tolist()
        return lengths

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        pad_id, side = self._source.padding
        return pad_batch(examples, pad_id, "right" if self.lstm else side, with_lengths=bool(self.lstm))

    def model(self) -> nn.Module:
        classes, source = self._classes, self._source
        bias = torch.zeros(len(classes.names))
        if classes.multi_label and not self._reopened:
            # From zero, the first steps would go into learning that nearly every answer is no, and that
            # would drown what the rare classes' few examples say.
            bias = losses.log_odds(self._counts, len(self._training[2]))
        if self.lstm:
            return LstmClassifier(source.network(), source.width, self.lstm, self.context, bias)
        assert isinstance(source, Encoder)
        return source.classifier(classes, bias)

    def vocabularies(self, model: Any) -> list[Vocabulary]:
        encoder, head = (
            (model.body.encoder, model.classifier) if self.lstm else (model, output_layer(model)[1])
        )
        classes = Vocabulary("classes", [head], class_names, "task.labels sets their order.")
        if self.vectors:
            return [Vocabulary("words", [encoder], word_names), classes]
        names = partial(token_names, folders=("", f"{_LSTM_ENCODER}/"))
        cure = "Give the task.model that it was trained from."
        return [Vocabulary("tokens", [encoder.get_input_embeddings()], names, cure), classes]

    def loss(self, model: nn.Module, batch: Mapping[str, Any]) -> Loss:
        inputs = dict(batch)
        targets = inputs.pop("labels")
        logits = model(**inputs).logits.float()
        weights = None
        if model.training:
            weights = losses.class_weights_on(logits.device, self.class_weights, tuple(self._counts.tolist()))
        total = losses.example_losses(logits, targets, weights).sum()
        return Loss({"loss": total}, outputs={"logits": logits.detach(), "labels": targets})

    def metrics(self, outputs: Mapping[str, Tensor]) -> dict[str, float]:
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
        logits, names = logits.detach().float().cpu(), self._classes.names
        decided = self._decide(logits).tolist()
        columns: dict[str, Tensor | Sequence[Any]]
        if self._classes.multi_label:
            columns, chances = {"label": [list(compress(names, row)) for row in decided]}, logits.sigmoid()
        else:
            columns, chances = {"label": [names[index] for index in decided]}, logits.softmax(dim=1)
        columns |= {f"p/{name}": chances[:, index] for index, name in enumerate(names)}
        return columns | ({"embedding": embedding.detach().float()} if self.embeddings else {})

    def export(self, folder: Path) -> None:
        self._classes.export(folder)
        if isinstance(self._source, WordVectors):
            self._source.export(folder)
        elif self.lstm:
            self._source.export(folder / _LSTM_ENCODER)
        else:
            self._source.export(folder, self._classes)

    def reopen(self, folder: Path) -> None:
        classes = Classes.reopen(folder)
        with reading_saved("words"):
            words = WordVectors.reopen(folder, self.max_length) if self.vectors else None
        name = str(folder / _LSTM_ENCODER if self.lstm else folder)
        self._reopened = classes, words or Encoder(name, self.max_length, self._is_pair, is_pretrained=False)

    def _decide(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() > self.threshold if self._classes.multi_label else logits.argmax(dim=1)

    def _read(self, path: Path) -> Rows:
        return read_rows(Path(path), self._text_columns, self.label, **self.table_options)

    def _prepare(
        self, split: str, rows: Rows, source: Source, classes: Classes, targets: Targets | None
    ) -> tuple[Tokens, Tokens | None]:
        """Tokenises a split, checks it and notes what it holds."""
        text, context = self._tokens(rows.texts, source)
        parts = [text, context] if context else [text]
        ids = np.concatenate([part.arrays["input_ids"] for part in parts])
        counts = source.counts(ids, rows.texts, self._is_pair)
        faults = [*rows.faults, counts.fault(rows.path, is_scored=targets is not None)]
        if split == "train" and targets is not None:
            faults.append(classes.fault(rows.path, targets))
        longest = sum(int((part.lengths >= source.max_length).sum()) for part in parts)
        cut = if_any(longest, "text", f"cut at {source.max_length:,} tokens, or just that long")
        self.note_texts(
            split,
            f"{rows.path.name}, {counted(len(text.lengths), 'row')}",
            [*rows.passed_over, *cut],
            faults,
            columns=rows.columns,
            classes="" if targets is None else classes.describe(targets),
            tokens=str(counts),
            example=rows.describe(0, [] if targets is None else classes_in(targets[0], classes.names)),
        )
        return text, context

    def _tokens(self, texts: list[list[str]], source: Source) -> tuple[Tokens, Tokens | None]:
        """The text, and its context if that is read apart."""
        if self.context == "joined":
            return Tokens(source.tokens(texts)), None
        return Tokens(source.tokens(texts[1:])), Tokens(source.tokens(texts[:1]))

    @cached_property
    def _training(self) -> tuple[Classes, Source, Examples]:
        rows = self._read(self.train)
        assert rows.labels
        listing = Path(self.labels) if self.labels else None
        classes = Classes.find(rows.labels, listing, self.multi_label, self.encoding)
        if self.groups:
            classes = classes.grouped(Path(self.groups), self.encoding)
        targets = classes.targets(rows.labels, _OR_MULTI_LABEL)  # first: a bad label needs no download
        source = (
            WordVectors.read(Path(self.vectors), chain(*rows.texts), self.max_length)
            if self.vectors
            else Encoder(self.pretrained, self.max_length, self._is_pair)
        )
        tokens = self._prepare("train", rows, source, classes, targets)
        read = partial(self._read, self.train)
        return classes, source, TrainingExamples(*tokens, targets, classes.names, source.fingerprint, read)

    @property
    def _classes(self) -> Classes:
        return (self._reopened or self._training)[0]

    @property
    def _source(self) -> Source:
        return (self._reopened or self._training)[1]

    @property
    def _is_pair(self) -> bool:
        return len(self._text_columns) == 2 and self.context == "joined"

    @cached_property
    def _counts(self) -> Tensor:
        classes, _, examples = self._training
        assert examples.targets is not None
        return torch.tensor(classes.counts(examples.targets), dtype=torch.float32)
