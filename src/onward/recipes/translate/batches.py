"""The tensors that go through a model: a padded batch, the encoder's memory and the decoder's state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from onward.recipes.common.layers import Lengths
from onward.recipes.translate.corpus import Pair
from onward.recipes.translate.vocabulary import END, PAD

_LONGEST_SPELLING = 32  # bytes
WORD_OPENS, WORD_CLOSES, CHARACTERS = 257, 258, 259  # after the padding, 0, and each byte plus 1


@dataclass
class Source:
    """The source sentences of a batch."""

    ids: Tensor
    """[sentences, positions], each closed by the end token and padded on the right."""
    spellings: Tensor | None = None
    """The bytes of each distinct word."""
    spelling_of: Tensor | None = None
    """Each position's row of `spellings`."""
    lengths: Lengths | None = None
    spelling_lengths: Lengths | None = None


@dataclass
class Target:
    """The target sentences of a batch."""

    previous: Tensor
    """What the decoder reads: the end token, then the sentence."""
    places: Tensor
    """Where, in `previous` flattened, a token is to be predicted. Known here, so a GPU need not be asked."""
    ids: Tensor
    weights: Tensor
    """Like `ids`, one for each of `places`."""

    def by_sentence(self, values: Tensor, padding: float = 0) -> Tensor:
        """A value for each of `places`, laid out as [sentences, positions]."""
        table = values.new_full((self.previous.numel(),), padding)
        return table.index_copy(0, self.places, values).view_as(self.previous)


@dataclass
class Batch:
    """Padded sentences, with their references and the beam to decode them with."""

    source: Source
    target: Target | None
    references: list[str | None]
    beam: int


def pad_batch(pairs: Sequence[Pair]) -> Batch:
    ids = _padded([pair.source for pair in pairs])
    source = Source(torch.from_numpy(ids), lengths=(ids != PAD).sum(1))
    if pairs[0].spellings is not None:
        source.spellings, source.spelling_of = _spelt(
            [pair.spellings or [] for pair in pairs], source.ids.shape
        )
        source.spelling_lengths = (source.spellings != 0).sum(1).numpy()
    target = None
    if targets := [pair.target for pair in pairs if pair.target is not None]:
        ids = _padded(targets)
        previous = np.roll(ids, 1, axis=1)
        previous[:, 0] = END
        places = np.flatnonzero(ids != PAD)
        weights = np.array([pair.weight for pair in pairs], np.float32)[places // ids.shape[1]]
        target = Target(*map(torch.from_numpy, (previous, places, ids.flatten()[places], weights)))
    return Batch(source, target, [pair.reference for pair in pairs if pair.beam], pairs[0].beam)


def _padded(rows: Sequence[NDArray[Any]]) -> NDArray[np.int64]:
    lengths = np.array([len(row) for row in rows])
    padded = np.full((len(rows), lengths.max() + 1), PAD, np.int64)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = np.concatenate(rows)
    padded[np.arange(len(rows)), lengths] = END
    return padded


def _spelt(sentences: list[list[str]], shape: torch.Size) -> tuple[Tensor, Tensor]:
    """The end token and the padding are spelt as the empty word."""
    rows, row_of = {"": 0}, np.zeros(shape, np.int64)
    for number, words in enumerate(sentences):
        row_of[number, : len(words)] = [rows.setdefault(word, len(rows)) for word in words]
    encoded = [word.encode()[:_LONGEST_SPELLING] for word in rows]
    spellings = np.zeros((len(rows), max(map(len, encoded)) + 2), np.int64)
    for row, word in enumerate(encoded):
        spellings[row, : len(word) + 2] = [WORD_OPENS, *(byte + 1 for byte in word), WORD_CLOSES]
    return torch.from_numpy(spellings), torch.from_numpy(row_of)


class Memory(NamedTuple):
    """What an encoder hands to its decoder."""

    outputs: Tensor
    is_real: Tensor
    """False at the padding."""
    finals: list[tuple[Tensor, Tensor]]
    """Each LSTM layer's last output and cell. A Transformer has none."""


class State(NamedTuple):
    """A sentence's hypotheses are consecutive rows. What they all attend to is kept once."""

    by_sentence: list[Tensor]
    by_hypothesis: list[Tensor]

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> "State":
        """None keeps all sentences."""
        return State(
            self.by_sentence if sentences is None else [part[sentences] for part in self.by_sentence],
            [part.index_select(0, hypotheses) for part in self.by_hypothesis],
        )
