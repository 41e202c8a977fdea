"""The LSTM head: token vectors, LSTM, summary, embedding, hidden layers, logits.

The parts are nested so that one pattern names each stretch that is worth freezing or leaving out of a warm
start: `body.encoder`, `body` (everything up to the embedding) and `classifier` (the last layer).
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, Self

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn

from onward.recipes.common.layers import Lengths, Lstm, pack, unpack
from onward.recipes.common.settings import Rate

Context = Literal["joined", "pooled", "embedding"]
_Width = Annotated[int, Field(gt=0, le=65_536)]


class LstmSettings(BaseModel):
    """The `task.lstm.*` settings."""

    model_config = ConfigDict(extra="forbid")

    width: _Width = 256
    layers: Annotated[int, Field(gt=0, le=100)] = 1
    bidirectional: bool = True
    dropout: Rate = 0.1
    summary: Literal["concat", "sum", "sum_outputs"] = "concat"
    embedding: _Width = 128
    hidden: list[_Width] = []


class Output(NamedTuple):
    """The logits of a batch, and the embedding of each text."""

    logits: Tensor
    embedding: Tensor


class LstmClassifier(nn.Module):
    """Classify a text with an LSTM over an encoder's token vectors."""

    def __init__(
        self, encoder: nn.Module, token_width: int, settings: LstmSettings, context: Context, bias: Tensor
    ) -> None:
        """`encoder` is called, and answers, as a `transformers` base model does."""
        super().__init__()
        self._context = context
        self.body = _Body(encoder, token_width, settings, takes_pooled=context == "pooled")
        widths = [settings.embedding * (2 if context == "embedding" else 1), *settings.hidden]
        self.dropout = nn.Dropout(settings.dropout)
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.classifier = nn.Linear(widths[-1], len(bias))
        with torch.no_grad():
            self.classifier.bias.copy_(bias)

    def forward(self, context: Mapping[str, Any] | None = None, **text: Any) -> Output:
        """Each text has the encoder's arguments, and may have its `lengths`."""
        features = embedding = self.body(text, context if self._context == "pooled" else None)
        if self._context == "embedding":
            with torch.no_grad():
                of_context = self.body(context)
            features = torch.cat([embedding, of_context], dim=1)
        for layer in self.hidden:
            features = layer(self.dropout(features.relu()))
        return Output(self.classifier(self.dropout(features.relu())), embedding)


class _Body(nn.Module):
    """The layers from a text's tokens to its embedding."""

    def __init__(self, encoder: nn.Module, token_width: int, settings: LstmSettings, takes_pooled: bool):
        super().__init__()
        self._summary = settings.summary
        outputs = settings.width * (2 if settings.bidirectional else 1)
        summary = {"concat": settings.layers * outputs, "sum": settings.width, "sum_outputs": outputs}
        self.encoder = encoder
        self.lstm = nn.ModuleList(
            _Layer(outputs if depth else token_width, settings.width, bidirectional=settings.bidirectional)
            for depth in range(settings.layers)
        )
        self.dropout = nn.Dropout(settings.dropout)
        self.embedding = nn.Linear(summary[self._summary] + takes_pooled * token_width, settings.embedding)

    def forward(self, text: Mapping[str, Any], context: Mapping[str, Any] | None = None) -> Tensor:
        vectors = self._encode(text).last_hidden_state
        features = self._summarise(vectors, text["attention_mask"], text.get("lengths"))
        if context is not None:
            # After the text: autocast keeps a weight's first cast, and one made here has no gradient.
            with torch.no_grad():
                pooled = _pooled(self._encode(context))
            features = torch.cat([features, pooled], dim=1)
        embedding: Tensor = self.embedding(self.dropout(features.relu()))
        return embedding

    def _encode(self, text: Mapping[str, Any]) -> Any:
        return self.encoder(**{name: value for name, value in text.items() if name != "lengths"})

    def _summarise(self, vectors: Tensor, mask: Tensor, lengths: Lengths | None) -> Tensor:
        packed = pack(vectors.float(), mask, lengths)  # so that neither direction reads the padding
        finals: list[Tensor] = []
        for depth, layer in enumerate(self.lstm):
            packed, (states, _) = layer(packed._replace(data=self.dropout(packed.data)) if depth else packed)
            finals += states.unbind()
        if self._summary == "sum_outputs":
            return unpack(packed, batch_first=False).sum(dim=0)
        return torch.cat(finals, dim=1) if self._summary == "concat" else torch.stack(finals).sum(dim=0)


class _Layer(Lstm):
    """One layer, with no dropout inside: cuDNN's would keep a random state apart from torch's generators."""

    def train(self, mode: bool = True) -> Self:
        # The mode changes no result here, but cuDNN refuses a backward pass through a frozen LSTM in eval.
        return super().train(True)


def _pooled(encoded: Any) -> Tensor:
    """The first token's vector where the model has no pooler, as in DistilBERT."""
    pooled: Tensor | None = getattr(encoded, "pooler_output", None)
    return encoded.last_hidden_state[:, 0] if pooled is None else pooled
