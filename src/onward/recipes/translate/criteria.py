"""What an adversary lowers, summed over a batch (Michel, Li, Neubig and Pino, 2019)."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from onward.recipes.translate.batches import Target
from onward.recipes.translate.settings import AdversarySettings

_MARGIN = 1.0


def criterion(settings: AdversarySettings, logits: Tensor, target: Target, words: Tensor) -> Tensor:
    """`logits` has a row for each of the target's tokens. `words` are the ids to force or to avoid."""
    if settings.criterion == "cross_entropy":  # lowering the model's own loss would help it
        return -functional.cross_entropy(logits, target.ids, reduction="sum")
    if settings.criterion == "all_bad_words":  # -log(1 - p), which stays finite as p nears 1
        return (logits.logsumexp(1) - logits.scatter(1, target.ids[:, None], -math.inf).logsumexp(1)).sum()

    is_wanted = torch.isin(torch.arange(logits.shape[1], device=logits.device), words) != settings.avoid
    wanted = logits.masked_fill(~is_wanted, -math.inf)
    if settings.criterion == "force_words":
        costs = logits.logsumexp(1) - wanted.logsumexp(1)
    else:
        costs = (_MARGIN + logits.masked_fill(is_wanted, -math.inf).amax(1) - wanted.amax(1)).relu()
    if settings.where == "all":
        return costs.sum()
    by_sentence = target.by_sentence(costs, math.inf)
    return (by_sentence[:, 0] if settings.where == "first" else by_sentence.amin(1)).sum()
