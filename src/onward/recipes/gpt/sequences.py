"""GPT-1's input transformations: each example becomes one token sequence or several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onward.recipes.common.cache import Arrays, cached_arrays, fingerprint
from onward.recipes.common.classes import Classes
from onward.recipes.common.regression import Scale
from onward.recipes.common.rows import Rows
from onward.recipes.gpt.backbone import Backbone, Markers
from onward.recipes.gpt.settings import Mode

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Layout:
    """Arrange a row's texts and the marker tokens into sequences, as the mode asks."""

    mode: Mode
    markers: Markers
    context: int
    forces_delimiter: bool

    @property
    def longest_text(self) -> int:
        return (
            self.context - 2 - self.forces_delimiter
            if self.mode == "classification"
            else self.context // 2 - 2
        )

    def reach_the_limit(self, tokens: Arrays) -> NDArray[np.bool_]:
        """For each row of `tokenised`, whether one of its texts is as long as a text may be."""
        places = np.flatnonzero(np.isin(tokens["tokens"], self.markers))
        gaps = np.diff(places, append=len(tokens["tokens"])) - 1
        return gaps.reshape(len(tokens["lengths"]), -1).max(1) >= self.longest_text  # type: ignore[no-any-return]

    def sequences(self, parts: list[list[int]]) -> list[list[int]]:
        start, delimiter, classify = self.markers
        if self.mode == "classification":
            closing = [delimiter, classify] if self.forces_delimiter else [classify]
            return [[start, *parts[0][: self.longest_text], *closing]]
        first, *others = (part[: self.longest_text] for part in parts)
        pairs = [(first, other) for other in others] + [(others[0], first)] * (self.mode == "similarity")
        return [[start, *a, delimiter, *b, classify] for a, b in pairs]


class Example(NamedTuple):
    """One row's token sequences, and its class or standardised number if that is known."""

    row: int
    sequences: list[Tensor]
    target: float | None


class Examples:
    """A data set of some rows of a tokenised table."""

    carried: Mapping[str, Sequence[Any]] | None = None

    def __init__(
        self, tokens: Arrays, rows: NDArray[Any], targets: NDArray[Any] | None, also: str = ""
    ) -> None:
        """`tokens` and `targets` are those of a whole table, of which this holds some `rows`.

        `also` goes into the fingerprint.
        """
        self._tokens, self._lengths = tokens["tokens"], tokens["lengths"]
        self._ends = np.cumsum(self._lengths, dtype=np.int64).reshape(self._lengths.shape)
        self._rows, self._targets = rows, targets
        self.lengths = self._lengths[rows].max(1) * self._lengths.shape[1]
        self.fingerprint = fingerprint(
            tokens
            | {"rows": rows, "also": np.array(also)}
            | ({} if targets is None else {"targets": targets})
        )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        row = int(self._rows[index])
        spans = zip(self._ends[row] - self._lengths[row], self._ends[row], strict=True)
        sequences = [torch.tensor(self._tokens[start:end], dtype=torch.long) for start, end in spans]
        return Example(row, sequences, None if self._targets is None else self._targets[row].item())


class TrainingFileExamples(Examples):
    """Rows of the training file, which can also be described for `onward replay`."""

    def __init__(
        self,
        tokens: Arrays,
        rows: NDArray[Any],
        targets: NDArray[Any] | None,
        table: Rows,
        classes: Classes | Scale,
        model: str,
    ) -> None:
        """`model` is the backbone's fingerprint."""
        super().__init__(tokens, rows, targets, also=repr([classes.names, model]))
        self._table, self._classes = table, classes

    def describe(self, index: int) -> str:
        row, _, target = self[index]
        assert target is not None
        return self._table.describe(row, self._classes.spelt(target))


def tokenised(parts: list[list[str]], backbone: Backbone, layout: Layout) -> Arrays:
    """All `tokens` end to end, and the `lengths` of each row's sequences."""

    def compute() -> Arrays:
        tokens, lengths = [], []
        for start in range(0, len(parts[0]), _ROWS_AT_ONCE):
            encoded = [backbone.encode(part[start : start + _ROWS_AT_ONCE]) for part in parts]
            rows = [layout.sequences(list(row)) for row in zip(*encoded, strict=True)]
            tokens.append(np.fromiter(chain.from_iterable(chain.from_iterable(rows)), np.int32))
            lengths.append(np.array([list(map(len, row)) for row in rows], np.int32))
        return {"tokens": np.concatenate(tokens), "lengths": np.concatenate(lengths)}

    return cached_arrays("gpt-sequences-2", [parts, backbone.encoder.to_str(), vars(layout)], compute)


def pad_batch(examples: list[Example]) -> dict[str, Tensor]:
    """`tokens` is [examples, sequences, positions], padded on the right."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    tokens, lengths = pad_sequence(sequences, batch_first=True), torch.tensor(list(map(len, sequences)))
    # Found here, because picking by a mask would make the host wait for a GPU.
    has_next = (torch.arange(tokens.shape[1]) < lengths[:, None] - 1).flatten().nonzero()[:, 0]
    batch = {
        "rows": torch.tensor([example.row for example in examples]),
        "tokens": tokens.unflatten(0, (len(examples), -1)),
        "lengths": lengths,
        "has_next": has_next,
    }
    if examples[0].target is not None:
        batch["targets"] = torch.tensor([example.target for example in examples])
    return batch
