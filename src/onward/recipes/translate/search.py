"""Beam search over a batch of sentences, with one model or an ensemble."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onward.recipes.translate.batches import Source
from onward.recipes.translate.translator import Translator
from onward.recipes.translate.vocabulary import END, PAD, UNKNOWN


class Rules(NamedTuple):
    """The settings of a beam search."""

    beam: int
    length_penalty: float = 1.0
    word_reward: float = 0.0
    unknown_reward: float = 0.0
    ratio: float = 2.0
    extra: int = 10
    """A translation has at most `ratio` times the source's tokens plus this."""


class Found(NamedTuple):
    """The best translation of a sentence, and its score."""

    ids: list[int]
    """Without the end token."""
    score: float


def beam_search(models: Sequence[tuple[Translator, float]], source: Source, rules: Rules) -> list[Found]:
    """The models' weights add up to 1. A sentence leaves once `beam` of its hypotheses have ended."""
    count, device = len(source.ids), source.ids.device
    limits = (((source.ids != PAD).sum(1) - 1) * rules.ratio).long() + rules.extra
    states = [model.start(source) for model, _ in models]
    sentences = torch.arange(count, device=device)
    prefixes = torch.full((count, 1, 1), END, device=device)  # sentences, hypotheses, tokens
    totals = torch.zeros(count, 1, device=device)
    best, ended = [Found([], -math.inf)] * count, torch.zeros_like(sentences)

    while True:
        length = prefixes.shape[2]  # of what ends now, with its end token
        chances = None
        for number, (model, weight) in enumerate(models):
            own, states[number] = model.advance(prefixes.flatten(0, 1)[:, -1:], states[number])
            chances = _weighted(own, weight) if chances is None else chances.add_(own, alpha=weight)
        assert chances is not None
        is_last = limits < length
        scores, parents, tokens = _extensions(
            chances.unflatten(0, totals.shape), totals, is_last, length, rules
        )

        # Only among the best `beam`, or a beam of 1 would end on its second choice.
        ends = ((tokens == END) & (scores > -math.inf))[:, : rules.beam]
        rows, ranks = ends.nonzero().unbind(1)
        finished = prefixes[rows, parents[rows, ranks], 1:].tolist()
        finals = (scores[rows, ranks] / length**rules.length_penalty).tolist()
        for sentence, ids, score in zip(sentences[rows].tolist(), finished, finals, strict=True):
            best[sentence] = max(best[sentence], Found(ids, score), key=lambda found: found.score)
        ended += ends.sum(1)

        if not len(going := ((ended < rules.beam) & ~is_last).nonzero()[:, 0]):
            return best
        open_scores = scores.masked_fill(tokens == END, -math.inf)[going]
        totals, ranks = open_scores.topk(min(rules.beam, open_scores.shape[1]))
        hypotheses = going[:, None] * prefixes.shape[1] + parents[going].gather(1, ranks)
        prefixes = torch.cat(
            [prefixes.flatten(0, 1)[hypotheses], tokens[going].gather(1, ranks)[..., None]], 2
        )
        remaining = going if len(going) < len(sentences) else None
        states = [[state.select(hypotheses.flatten(), remaining) for state in own] for own in states]
        sentences, limits, ended = sentences[going], limits[going], ended[going]


def _weighted(chances: Tensor, weight: float) -> Tensor:
    return chances if weight == 1 else chances.mul_(weight)


def _extensions(
    chances: Tensor, totals: Tensor, is_last: Tensor, length: int, rules: Rules
) -> tuple[Tensor, Tensor, Tensor]:
    """The best twice `beam` of each sentence, so that `beam` go on even if as many end."""
    to_end = chances[..., END] if length > 1 else torch.full_like(totals, -math.inf)
    chances[..., END] = to_end - rules.word_reward  # which is added to all below
    chances[..., UNKNOWN] += rules.unknown_reward
    chances[..., PAD] = -math.inf
    chances[is_last, :, END + 1 :] = -math.inf
    # First within each hypothesis, which spares a pass over the whole vocabulary.
    own, tokens = chances.topk(min(2 * rules.beam, chances.shape[2]))
    candidates = (own + (totals + rules.word_reward)[..., None]).flatten(1)
    scores, places = candidates.topk(min(2 * rules.beam, candidates.shape[1]))
    return scores, places // own.shape[2], tokens.flatten(1).gather(1, places)
