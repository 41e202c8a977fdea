"""Classification scores, computed once over a whole split."""

import torch
from torch import Tensor


def multi_label_scores(predicted: Tensor, true: Tensor) -> dict[str, float]:
    """Micro, macro and weighted F1 from two boolean tables of examples by classes."""
    return _f1_scores(hits=(predicted & true).sum(0), predictions=predicted.sum(0), support=true.sum(0))


def single_label_scores(predicted: Tensor, true: Tensor, classes: int) -> dict[str, float]:
    """Accuracy and the three F1s from two vectors of class ids."""
    right = predicted == true
    hits, predictions, support = (ids.bincount(minlength=classes) for ids in (true[right], predicted, true))
    return {"accuracy": _ratio(right.sum(), support.sum()).item(), **_f1_scores(hits, predictions, support)}


def _f1_scores(hits: Tensor, predictions: Tensor, support: Tensor) -> dict[str, float]:
    """Every class counts in the macro mean, so one that is neither present nor predicted adds a 0."""
    per_class = _ratio(2 * hits, predictions + support)
    return {
        "f1_micro": _ratio(2 * hits.sum(), predictions.sum() + support.sum()).item(),
        "f1_macro": per_class.mean().item(),
        "f1_weighted": _ratio((per_class * support.cpu()).sum(), support.sum()).item(),
    }


def _ratio(part: Tensor, count: Tensor) -> Tensor:
    """0 where the count is 0. On the CPU, since not every accelerator has float64."""
    return part.cpu().to(torch.float64) / count.cpu().clamp(min=1)
