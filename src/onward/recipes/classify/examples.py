"""A tokenised split, and how its examples are padded into a batch."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onward.recipes.common.cache import Arrays, fingerprint
from onward.recipes.common.classes import Classes, Targets
from onward.recipes.common.regression import Scale
from onward.recipes.common.rows import Rows

Example = dict[str, Any]
"""The model's inputs, with `labels` if they are known and `context`, inputs again, if it is read apart."""


class Tokens:
    """All examples' tokens lie end to end in flat arrays, which loader workers share without copying."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.lengths = arrays["lengths"]
        self._ends = np.cumsum(self.lengths, dtype=np.int64)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        span = slice(self._ends[index] - self.lengths[index], self._ends[index])
        inputs = {name: values for name, values in self.arrays.items() if name != "lengths"}
        return {name: torch.tensor(values[span], dtype=torch.long) for name, values in inputs.items()}

    def take(self, is_taken: NDArray[np.bool_]) -> "Tokens":
        of_tokens = is_taken.repeat(self.lengths)
        return Tokens({k: v[is_taken if k == "lengths" else of_tokens] for k, v in self.arrays.items()})


class Examples:
    """A tokenised split as a data set, with its targets if they are known."""

    carried: Mapping[str, Sequence[Any]] | None = None

    def __init__(
        self, text: Tokens, context: Tokens | None, targets: Targets | None, names: list[str], source: str
    ) -> None:
        """`source` is the fingerprint of an encoder's config, or of the fixed word vectors."""
        self._text, self._context, self.targets = text, context, targets
        self.lengths = text.lengths + context.lengths if context else text.lengths
        content = {**text.arrays, "classes": np.array(len(names), np.int64)}
        if targets is not None:
            content["targets"] = targets
        if context:
            content |= {f"context {name}": values for name, values in context.arrays.items()}
        self.fingerprint = fingerprint(content | {"source": np.array(source)})

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        example: Example = self._text[index]
        if self._context:
            example["context"] = self._context[index]
        if self.targets is not None:
            example["labels"] = torch.tensor(self.targets[index])
        return example


class TrainingExamples(Examples):
    """The training split, which can also describe an example for `onward replay`."""

    def __init__(
        self,
        text: Tokens,
        context: Tokens | None,
        targets: Targets,
        classes: Classes | Scale,
        source: str,
        read: Callable[[], Rows],
    ) -> None:
        """`read` reads the table again, so that training need not keep the texts in memory."""
        super().__init__(text, context, targets, classes.names, source)
        self._classes, self._read = classes, read

    def describe(self, index: int) -> str:
        assert self.targets is not None
        return self._rows.describe(index, self._classes.spelt(self.targets[index]))

    @cached_property
    def _rows(self) -> Rows:
        return self._read()


def pad_batch(
    examples: list[Example], pad_id: int, side: Literal["left", "right"], with_lengths: bool
) -> dict[str, Any]:
    def pad(rows: list[Tensor], value: int = 0) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)

    columns = {name: [example[name] for example in examples] for name in examples[0]}
    batch: dict[str, Any] = {
        "input_ids": pad(columns["input_ids"], pad_id),
        "attention_mask": pad([torch.ones_like(ids) for ids in columns["input_ids"]]),
    }
    if with_lengths:
        batch["lengths"] = batch["attention_mask"].sum(1).numpy()
    if "token_type_ids" in columns:
        batch["token_type_ids"] = pad(columns["token_type_ids"])
    if "context" in columns:
        batch["context"] = pad_batch(columns["context"], pad_id, side, with_lengths)
    if "labels" in columns:
        batch["labels"] = torch.stack(columns["labels"])
    return batch
