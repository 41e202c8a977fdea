"""Stacked LSTMs with attention and input feeding, after Luong, Pham and Manning (2015)."""

import math

import torch
from torch import Tensor, nn

from onward.recipes.common.layers import Dropout, Lengths, Lstm, Sizes, pack, unpack
from onward.recipes.translate.batches import Memory, State

_FIRST_WEIGHTS = 0.1


class LstmEncoder(nn.Module):
    """The first layer reads both ways, each at half the width."""

    def __init__(self, sizes: Sizes, layers: int) -> None:
        super().__init__()
        width = sizes.width
        # One module a layer: cuDNN's own dropout between layers has a state outside the generator.
        others = (Lstm(width, width) for _ in range(layers - 1))
        self.layers = nn.ModuleList([Lstm(width, width // 2, bidirectional=True), *others])
        self.dropout = Dropout(sizes.dropout)
        _draw_first_weights(self.layers)

    def forward(self, embedded: Tensor, is_real: Tensor, lengths: Lengths | None) -> Memory:
        scaled = embedded * embedded.shape[2] ** 0.5
        packed, finals = pack(scaled, is_real, lengths), []
        for layer in self.layers:
            packed, (last, cell) = layer(packed._replace(data=self.dropout(packed.data)))
            finals.append((torch.cat(last.unbind(), dim=1), torch.cat(cell.unbind(), dim=1)))
        return Memory(unpack(packed, batch_first=True, length=is_real.shape[1]), is_real, finals)


class LstmDecoder(nn.Module):
    """A stack of LSTM cells with attention and input feeding."""

    def __init__(self, sizes: Sizes, layers: int, attention: str) -> None:
        super().__init__()
        width = sizes.width
        self.cells = nn.ModuleList(
            nn.LSTMCell(width * (1 if number else 2), width) for number in range(layers)
        )
        self.attention = _MlpScores(width) if attention == "mlp" else _DotScores()
        self.first_context = nn.Parameter(torch.zeros(width))
        self.out, self.dropout = nn.Linear(2 * width, width), Dropout(sizes.dropout)
        _draw_first_weights(self.cells)

    def start(self, memory: Memory) -> State:
        """Each layer starts where the encoder's layer of the same number ended, or else its last."""
        blank = torch.zeros_like(memory.outputs[:, 0])
        finals = memory.finals or [(blank, blank)]
        starts = [part for number in range(len(self.cells)) for part in finals[min(number, len(finals) - 1)]]
        keys = self.attention.keys(memory.outputs)
        return State([memory.is_real, memory.outputs, keys], [blank + self.first_context, *starts])

    def forward(self, embedded: Tensor, state: State) -> tuple[Tensor, State]:
        (is_real, values, keys), (context, *held) = state
        outputs = []
        for token in self.dropout(embedded * embedded.shape[2] ** 0.5).unbind(1):
            x = torch.cat([token, context], dim=1)
            for at, cell in zip(range(0, len(held), 2), self.cells, strict=True):
                held[at : at + 2] = cell(x, (held[at], held[at + 1]))
                x = self.dropout(held[at])
            queries = x.view(len(keys), -1, x.shape[1])  # a sentence's hypotheses together
            scores = self.attention(queries, keys)
            context = (scores.masked_fill(~is_real[:, None], -math.inf).softmax(2) @ values).view_as(x)
            outputs.append(torch.cat([x, context], dim=1))
        return self.out(torch.stack(outputs, dim=1)), State(state.by_sentence, [context, *held])


class _DotScores(nn.Module):
    """Score the source's positions by their dot product with the query."""

    def keys(self, outputs: Tensor) -> Tensor:
        return outputs

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        return queries @ keys.mT


class _MlpScores(nn.Module):
    """Score the source's positions with a hidden layer over the query and the key."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.keys, self.query = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.score = nn.Linear(width, 1, bias=False)

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.score((keys[:, None] + self.query(queries)[:, :, None]).tanh())[..., 0]  # type: ignore[no-any-return]


def _draw_first_weights(module: nn.Module) -> None:
    for parameter in module.parameters():
        nn.init.uniform_(parameter, -_FIRST_WEIGHTS, _FIRST_WEIGHTS)
