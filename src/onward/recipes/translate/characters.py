"""Builds a source word's embedding from its bytes, so that an unknown word is not lost."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from onward.recipes.common.layers import Lstm
from onward.recipes.translate.batches import CHARACTERS

_EMBEDDING, _FILTERS, _FILTER_WIDTHS = 128, 128, (3, 5)


class Convolutions(nn.Module):
    """Filters, their maximum over the word, and a highway layer (Kim et al., 2016)."""

    width = _FILTERS * len(_FILTER_WIDTHS)

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(CHARACTERS, _EMBEDDING, padding_idx=0)
        self.filters = nn.ModuleList(
            nn.Conv1d(_EMBEDDING, _FILTERS, size, padding="same") for size in _FILTER_WIDTHS
        )
        self.gate, self.change = nn.Linear(self.width, self.width), nn.Linear(self.width, self.width)

    def forward(self, spellings: Tensor) -> Tensor:
        is_real = (spellings != 0)[:, None]
        embedded = self.embedding(spellings).mT * is_real
        found = torch.cat([each(embedded) for each in self.filters], dim=1).tanh()
        word = found.masked_fill(~is_real, -1).amax(dim=2)
        gate = self.gate(word).sigmoid()
        return gate * self.change(word).relu() + (1 - gate) * word  # type: ignore[no-any-return]


class Recurrent(nn.Module):
    """The last states of an LSTM that reads the word both ways."""

    width = 256

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(CHARACTERS, _EMBEDDING, padding_idx=0)
        self.lstm = Lstm(_EMBEDDING, self.width // 2, bidirectional=True)

    def forward(self, spellings: Tensor) -> Tensor:
        lengths = (spellings != 0).sum(1).cpu()
        _, (last, _) = self.lstm(pack_padded_sequence(self.embedding(spellings), lengths, True, False))
        return torch.cat(last.unbind(), dim=1)


SPELLERS: dict[str, type[Convolutions | Recurrent]] = {"cnn": Convolutions, "lstm": Recurrent}
