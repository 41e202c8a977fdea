"""A tokenised split, and how its examples are padded into a batch."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onward.recipes.cache import Arrays, fingerprint
from onward.recipes.classify.labels import Targets

Example = dict[str, Tensor]


class Examples:
    """All examples' tokens lie end to end in flat arrays, which loader workers share without copying."""

    def __init__(self, tokens: Arrays, targets: Targets, classes: int) -> None:
        self.lengths = tokens["lengths"]
        self.targets = targets
        self.fingerprint = fingerprint({**tokens, "targets": targets, "classes": np.array(classes, np.int64)})
        self._inputs = {name: values for name, values in tokens.items() if name != "lengths"}
        self._ends = np.cumsum(self.lengths, dtype=np.int64)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        span = slice(self._ends[index] - self.lengths[index], self._ends[index])
        inputs = {name: torch.tensor(values[span], dtype=torch.long) for name, values in self._inputs.items()}
        return {**inputs, "labels": torch.tensor(self.targets[index])}


def pad_batch(examples: list[Example], pad_id: int, side: Literal["left", "right"]) -> dict[str, Tensor]:
    def pad(rows: list[Tensor], value: int = 0) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)

    columns = {name: [example[name] for example in examples] for name in examples[0]}
    batch = {
        "input_ids": pad(columns["input_ids"], pad_id),
        "attention_mask": pad([torch.ones_like(ids) for ids in columns["input_ids"]]),
        "labels": torch.stack(columns["labels"]),
    }
    if "token_type_ids" in columns:
        batch["token_type_ids"] = pad(columns["token_type_ids"])
    return batch
