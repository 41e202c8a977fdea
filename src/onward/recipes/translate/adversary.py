"""Swap source words so as to mislead the model (Michel, Li, Neubig and Pino, 2019)."""

import math
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from onward import OnwardError
from onward.recipes.common.cache import hash_json
from onward.recipes.common.layers import sent
from onward.recipes.translate.batches import Source, Target
from onward.recipes.translate.files import TextFile
from onward.recipes.translate.settings import AdversarySettings
from onward.recipes.translate.translator import Translator
from onward.recipes.translate.vocabulary import PAD, RESERVED, UNKNOWN, Languages, Vocabulary
from onward.toolkit import evaluating

_MARGIN = 1.0


class Adversary:
    """Swap source words so as to mislead the model."""

    def __init__(
        self, settings: AdversarySettings, languages: Languages, alternatives: Path | None, encoding: str
    ) -> None:
        self._settings = settings
        self._words = _ids("words", settings.words, languages.target)
        self._allowed = _ids("allowed", settings.allowed, languages.source)
        self._forbidden = torch.cat(
            [torch.arange(UNKNOWN), _ids("forbidden", settings.forbidden, languages.source)]
        )
        listed = _read_alternatives(alternatives, encoding, languages.source) if alternatives else None
        self._alternatives = _Alternatives(listed, len(languages.source)) if listed else None
        self.fingerprint = hash_json(listed)

    def attack(self, model: Translator, source: Source, target: Target) -> Source:
        """It runs without dropout, and leaves no gradient on the weights."""
        settings, table = self._settings, model.source_table().detach()
        for _ in range(settings.iterations):
            is_blind = settings.name == "random" and settings.temperature is None
            gradient = None if is_blind else self.gradient(model, source, target)
            with torch.autocast(table.device.type, enabled=False):
                source = Source(self._swapped(source.ids, gradient, table), lengths=source.lengths)
        return source

    def gradient(self, model: Translator, source: Source, target: Target) -> Tensor:
        with evaluating(model), torch.enable_grad():
            # Only dropout stays off, since cuDNN's LSTM has no backward pass in eval mode.
            for module in model.modules():
                module.training = not isinstance(module, nn.Dropout)
            embedded = model.embed(source).detach().requires_grad_()
            logits = model(source, target, embedded)
            (gradient,) = torch.autograd.grad(
                criterion(self._settings, logits, target, sent(self._words, logits.device)), embedded
            )
        if self._settings.gradient == "unit":
            return functional.normalize(gradient, dim=2)
        return gradient.sign() if self._settings.gradient == "sign" else gradient

    def _swapped(self, ids: Tensor, gradient: Tensor | None, table: Tensor) -> Tensor:
        settings, is_out = self._settings, ~self._candidates(ids, table)
        if settings.name == "brute_force":
            assert gradient is not None
            gains = (gradient * table[ids]).sum(2, keepdim=True) - gradient @ table.T
            if settings.per_distance:
                gains /= torch.cdist(table[ids.flatten()], table).view_as(gains).clamp(min=1e-12)
            urgency, words = gains.masked_fill_(is_out, -math.inf).max(2)
            urgency = urgency.masked_fill(urgency <= 0, -math.inf)  # better left as it is
        else:
            draws, words = torch.rand(is_out.shape, device=ids.device).masked_fill_(is_out, -1).max(2)
            # Gumbel noise: its largest values are a draw without replacement.
            urgency = -torch.empty_like(draws).exponential_().log()
            if gradient is not None and settings.temperature:
                urgency += gradient.norm(dim=2).clamp(min=1e-30).log() / settings.temperature
            urgency = urgency.masked_fill(draws < 0, -math.inf)
        ranks = urgency.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        return torch.where((ranks < settings.swaps) & (urgency > -math.inf), words, ids)

    def _candidates(self, ids: Tensor, table: Tensor) -> Tensor:
        """[sentences, positions, words]: whether that word may go there."""
        settings, device = self._settings, ids.device
        if ids.is_cuda:  # the host would have to wait for the number of distinct words
            present, row_of = ids.flatten(), torch.arange(ids.numel(), device=device).view_as(ids)
        else:
            present, row_of = ids.unique(return_inverse=True)
        is_limited = bool(settings.allowed or settings.neighbours or self._alternatives)
        may = torch.full((len(present), len(table)), not is_limited, device=device)
        # Not `may[indices] = True`, which copies that value to a GPU and waits.
        may.index_fill_(1, sent(self._allowed, device), True)
        if settings.neighbours:
            points = functional.normalize(table, dim=1) if settings.cosine else table
            distances = torch.cdist(points[present], points).scatter_(1, present[:, None], math.inf)
            distances[:, :UNKNOWN] = math.inf
            may.scatter_(1, distances.topk(min(settings.neighbours, len(table)), largest=False).indices, True)
        if self._alternatives:
            may.scatter_(1, self._alternatives.of(present), True)
        may.index_fill_(1, sent(self._forbidden, device), False).scatter_(1, present[:, None], False)
        may &= (present >= len(RESERVED))[:, None]
        return may[row_of]


class _Alternatives:
    """Holds what may replace each word, one list after another."""

    def __init__(self, listed: dict[int, list[int]], words: int) -> None:
        lists = [sorted(set(listed.get(word, ()))) for word in range(words)]
        self._longest = max(map(len, lists))
        self._starts = torch.tensor([0, *map(len, lists)]).cumsum(0)
        self._all = torch.tensor([*chain.from_iterable(lists), PAD])

    def of(self, words: Tensor) -> Tensor:
        """Give a row for each word, filled up with the padding token, which is always forbidden."""
        starts = sent(self._starts, words.device)
        places = starts[words, None] + torch.arange(self._longest, device=words.device)
        return sent(self._all, words.device)[places.where(places < starts[words + 1, None], -1)]


def _ids(setting: str, words: Sequence[str], vocabulary: Vocabulary) -> Tensor:
    ids = [vocabulary.id_of_word(word) for word in words]
    if None in ids:
        raise OnwardError(
            f"task.adversary.{setting} holds {words[ids.index(None)]!r}, which is not one token of the "
            "vocabulary. Leave it out, or raise task.vocabulary."
        )
    return torch.tensor(ids, dtype=torch.long)


def _read_alternatives(path: Path, encoding: str, vocabulary: Vocabulary) -> dict[int, list[int]]:
    """Each line is a word and what may replace it. Words that are not one token are passed over."""
    alternatives: dict[int, list[int]] = {}
    for line in TextFile(path, encoding).lines():
        word, *others = [vocabulary.id_of_word(word) for word in line.split()] or [None]
        if word is not None:
            alternatives.setdefault(word, []).extend(other for other in others if other is not None)
    if not any(alternatives.values()):
        raise OnwardError(
            f"{path} gives no alternative for a word of the vocabulary. Put a word on each line, and after "
            "it, parted by spaces, those that may replace it."
        )
    return alternatives


def criterion(settings: AdversarySettings, logits: Tensor, target: Target, words: Tensor) -> Tensor:
    """Compute what the adversary lowers, summed over a batch.

    `logits` has a row for each of the target's tokens. `words` are the ids to force or to avoid.
    """
    if settings.criterion == "cross_entropy":  # lowering the model's own loss would help it
        return -functional.cross_entropy(logits, target.ids, reduction="sum")
    if settings.criterion == "all_bad_words":  # -log(1 - p), which stays finite as p nears 1
        return (logits.logsumexp(1) - logits.scatter(1, target.ids[:, None], -math.inf).logsumexp(1)).sum()

    is_wanted = (
        logits.new_zeros(logits.shape[1], dtype=torch.bool).index_fill_(0, words, True) != settings.avoid
    )
    wanted = logits.masked_fill(~is_wanted, -math.inf)
    if settings.criterion == "force_words":
        costs = logits.logsumexp(1) - wanted.logsumexp(1)
    else:
        costs = (_MARGIN + logits.masked_fill(is_wanted, -math.inf).amax(1) - wanted.amax(1)).relu()
    if settings.where == "all":
        return costs.sum()
    by_sentence = target.by_sentence(costs, math.inf)
    return (by_sentence[:, 0] if settings.where == "first" else by_sentence.amin(1)).sum()
