"""The Transformer of Vaswani et al. (2017). Both halves take embeddings that are not yet scaled."""

from torch import Tensor, nn

from onward.recipes.common.layers import (
    Dropout,
    EncoderLayer,
    FeedForward,
    Residual,
    SelfAttention,
    Sizes,
    attend,
    linear,
    sinusoids,
    split_heads,
)
from onward.recipes.translate.batches import Memory, State


class _Stack(nn.Module):
    """What the encoder and the decoder share: positions, dropout, the layers and a last norm."""

    def __init__(self, sizes: Sizes, layers: list[nn.Module]) -> None:
        super().__init__()
        self.dropout, self.layers = Dropout(sizes.dropout), nn.ModuleList(layers)
        self.norm = nn.LayerNorm(sizes.width) if sizes.norm_first else nn.Identity()

    def _placed(self, embedded: Tensor, start: int) -> Tensor:
        positions = sinusoids(start, embedded.shape[1], embedded)
        return self.dropout(positions.add(embedded, alpha=embedded.shape[2] ** 0.5))  # type: ignore[no-any-return]


class TransformerEncoder(_Stack):
    """Encode the source's embeddings with self-attention."""

    def __init__(self, sizes: Sizes, layers: int) -> None:
        super().__init__(sizes, [EncoderLayer(sizes, nn.ReLU()) for _ in range(layers)])

    def forward(self, embedded: Tensor, is_real: Tensor, _lengths: object) -> Memory:
        x = self._placed(embedded, 0)
        for layer in self.layers:
            x = layer(x, is_real)
        return Memory(self.norm(x), is_real, [])


class TransformerDecoder(_Stack):
    """Decode with causal self-attention, and attention to the source."""

    def __init__(self, sizes: Sizes, layers: int) -> None:
        super().__init__(sizes, [_DecoderLayer(sizes) for _ in range(layers)])
        # All layers' keys and values in one product.
        self.read_source = linear(sizes.width, 2 * sizes.width * layers)
        self._heads = sizes.heads

    def start(self, memory: Memory) -> State:
        keys_and_values = split_heads(self.read_source(memory.outputs), 2 * len(self.layers), self._heads)
        return State([memory.is_real, *keys_and_values.unbind(1)], [])

    def forward(self, embedded: Tensor, state: State) -> tuple[Tensor, State]:
        """Any number of positions from the start, and after that one at a time."""
        is_real, *sources = state.by_sentence
        pasts, known = state.by_hypothesis, []
        x = self._placed(embedded, pasts[0].shape[3] if pasts else 0)
        for number, layer in enumerate(self.layers):
            key, value = sources[2 * number : 2 * number + 2]
            x, own = layer(x, key, value, is_real, pasts[number] if pasts else None)
            known.append(own)
        return self.norm(x), State(state.by_sentence, known)


class _DecoderLayer(nn.Module):
    """One layer of the decoder."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.attention, self.source_attention = SelfAttention(sizes), _SourceAttention(sizes)
        self.feed_forward = FeedForward(sizes, nn.ReLU())

    def forward(
        self, x: Tensor, key: Tensor, value: Tensor, is_real: Tensor, past: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        x, known = self.attention(x, is_causal=True, past=past)
        return self.feed_forward(self.source_attention(x, key, value, is_real)), known


class _SourceAttention(Residual):
    """The sublayer in which the decoder attends to the source."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.query, self.out = linear(sizes.width, sizes.width), linear(sizes.width, sizes.width)

    def forward(self, x: Tensor, key: Tensor, value: Tensor, is_real: Tensor) -> Tensor:
        queries = self.query(self.enter(x)).view(len(key), -1, x.shape[2])  # a sentence's hypotheses together
        mixed = attend(split_heads(queries, 1, key.shape[1]).squeeze(1), key, value, is_real)
        return self.leave(x, self.out(mixed).view_as(x))
