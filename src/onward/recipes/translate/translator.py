"""The model: one encoder and decoder, or several whose answers are combined."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from onward import OnwardError
from onward.recipes.common.layers import Lengths, Lstm, Sizes, pack
from onward.recipes.translate.batches import CHARACTERS, Source, State, Target
from onward.recipes.translate.lstm import LstmDecoder, LstmEncoder
from onward.recipes.translate.settings import TranslateSettings
from onward.recipes.translate.transformer import TransformerDecoder, TransformerEncoder
from onward.recipes.translate.vocabulary import PAD, Languages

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

    def forward(self, spellings: Tensor, _lengths: object) -> Tensor:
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

    def forward(self, spellings: Tensor, lengths: Lengths | None) -> Tensor:
        _, (last, _) = self.lstm(pack(self.embedding(spellings), spellings != 0, lengths))
        return torch.cat(last.unbind(), dim=1)


# They build a source word's embedding from its bytes, so that an unknown word is not lost.
SPELLERS: dict[str, type[Convolutions | Recurrent]] = {"cnn": Convolutions, "lstm": Recurrent}


class Member(nn.Module):
    """The target's embeddings are the output layer too, and the source's if the vocabulary is shared."""

    def __init__(self, settings: TranslateSettings, languages: Languages) -> None:
        super().__init__()
        width, kind = settings.width, settings.architecture
        sizes = Sizes(width, settings.heads, settings.feed_forward, settings.dropout, settings.norm_first)
        self.source_words = _embedding(len(languages.source), width)
        self.target_words = _embedding(len(languages.target), width)
        if languages.are_shared:
            self.target_words.weight = self.source_words.weight
        self.speller = SPELLERS[settings.characters]() if settings.characters else None
        if self.speller:
            self.join = nn.Linear(width + self.speller.width, width)
        self.encoder = (LstmEncoder if kind == "lstm" else TransformerEncoder)(sizes, settings.encoder_layers)
        self.decoder: TransformerDecoder | LstmDecoder = (
            TransformerDecoder(sizes, settings.decoder_layers)
            if kind == "transformer"
            else LstmDecoder(sizes, settings.decoder_layers, settings.attention)
        )

    def embed(self, source: Source) -> Tensor:
        words: Tensor = self.source_words(source.ids)
        if not self.speller:
            return words
        assert source.spelling_of is not None
        each = self.speller(source.spellings, source.spelling_lengths)
        # At the size of a word's embedding, which the encoder scales up.
        spelt = functional.embedding(source.spelling_of, each) / words.shape[2] ** 0.5
        return self.join(torch.cat([words, spelt], dim=2))  # type: ignore[no-any-return]


class Translator(nn.Module):
    """One encoder and decoder, or several whose answers are combined."""

    vocabularies: Tensor

    def __init__(self, settings: TranslateSettings, languages: Languages) -> None:
        super().__init__()
        count = len(settings.members) or 1
        self.members = nn.ModuleList(Member(settings, languages) for _ in range(count))
        self._combine = settings.combine if count > 1 else None
        if self._combine == "bottleneck":
            self.bottleneck = nn.Linear(count * settings.width, settings.width)
        self.own_mark = list(bytes.fromhex(languages.fingerprint))
        # It travels with the weights, to tell if they were learnt for other ids.
        self.register_buffer("vocabularies", torch.tensor(self.own_mark, dtype=torch.uint8))
        self.register_load_state_dict_post_hook(_require_own_ids)

    def forward(self, source: Source, target: Target, embedded: Tensor | None = None) -> Tensor:
        """The logits for each of the target's `places`."""
        outputs, _ = self._decode(target.previous, self.start(source, embedded))
        return self._logits([output.flatten(0, 1).index_select(0, target.places) for output in outputs])

    def embed(self, source: Source) -> Tensor:
        """The members' embeddings of the source, side by side. `source_table` has them for each word."""
        return torch.cat([member.embed(source) for member in self._members], dim=2)

    def source_table(self) -> Tensor:
        return torch.cat([member.source_words.weight for member in self._members], dim=1)

    def start(self, source: Source, embedded: Tensor | None = None) -> list[State]:
        parts = (self.embed(source) if embedded is None else embedded).chunk(len(self.members), dim=2)
        return [
            member.decoder.start(member.encoder(part, source.ids != PAD, source.lengths))
            for member, part in zip(self._members, parts, strict=True)
        ]

    def advance(self, tokens: Tensor, states: list[State]) -> tuple[Tensor, list[State]]:
        """Reads `tokens`, and gives the log-probabilities of what follows the last."""
        outputs, states = self._decode(tokens, states)
        return self._logits([output[:, -1] for output in outputs]).log_softmax(1), states

    @property
    def _members(self) -> Sequence[Member]:
        return self.members  # type: ignore[return-value]

    def _decode(self, tokens: Tensor, states: list[State]) -> tuple[list[Tensor], list[State]]:
        decoded = [
            m.decoder(m.target_words(tokens), state) for m, state in zip(self._members, states, strict=True)
        ]
        return [output for output, _ in decoded], [state for _, state in decoded]

    def _logits(self, outputs: list[Tensor]) -> Tensor:
        if self._combine == "bottleneck":
            outputs = [self.bottleneck(torch.cat(outputs, dim=1))]
        each = [
            functional.linear(x, m.target_words.weight) for x, m in zip(outputs, self._members, strict=False)
        ]
        each = [logits.to(torch.promote_types(logits.dtype, torch.float32)) for logits in each]
        if self._combine == "probabilities":
            return torch.stack(each).log_softmax(2).logsumexp(0) - math.log(len(each))
        return each[0] if len(each) == 1 else torch.stack(each).mean(0)


def _require_own_ids(model: Translator, _: object) -> None:
    if model.vocabularies.tolist() != model.own_mark:
        raise OnwardError(
            "The saved weights were learnt with another vocabulary, so that each id stands for another word. "
            "Add task.vocabulary_from, with the run or export that they come from."
        )


def _embedding(words: int, width: int) -> nn.Embedding:
    embedding = nn.Embedding(words, width)
    nn.init.normal_(embedding.weight, std=0.5 * width**-0.5)
    return embedding
