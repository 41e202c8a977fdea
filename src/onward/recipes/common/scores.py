"""Scores of classification and regression, computed once over a whole split."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def multi_label_scores(predicted: Tensor, true: Tensor, names: Sequence[str] = ()) -> dict[str, float]:
    """Micro, macro and weighted F1 from two boolean tables of examples by classes.

    Given the classes' names, also each one's own scores, such as `recall/joy`.
    """
    counts = (predicted & true).sum(0), predicted.sum(0), true.sum(0)
    return _f1_scores(*counts) | _class_scores(names, *counts)


def single_label_scores(
    predicted: Tensor, true: Tensor, classes: int, names: Sequence[str] = ()
) -> dict[str, float]:
    """The same, and accuracy, from two vectors of class ids."""
    right = predicted == true
    counts = [ids.bincount(minlength=classes) for ids in (true[right], predicted, true)]
    accuracy = _ratio(right.sum(), counts[2].sum()).item()
    return {"accuracy": accuracy} | _f1_scores(*counts) | _class_scores(names, *counts)


def ranking_scores(scores: Tensor, true: Tensor) -> dict[str, float]:
    """ROC-AUC and PR-AUC (average precision), from a vector of class ids and scores that rise with belief.

    For two classes, `scores` may be a vector for class 1. A table of examples by classes gives the mean of
    each class against the rest, so pass probabilities, not logits. A class that no example has, or that all
    have, is left out. NaN if none remains, or if a score is NaN.
    """
    from sklearn.metrics import average_precision_score, roc_auc_score

    values, ids = scores.detach().cpu().double(), true.cpu()
    columns = {1: values} if values.ndim == 1 else dict(enumerate(values.T))
    if len(columns) == 2:
        del columns[0]
    pairs = [
        ((ids == index).numpy(), column.clamp(-1e300, 1e300).numpy())
        for index, column in columns.items()
        if 0 < (ids == index).sum() < len(ids) and not values.isnan().any()
    ]
    return {
        name: math.fsum(score(*pair) for pair in pairs) / len(pairs) if pairs else math.nan
        for name, score in (("roc_auc", roc_auc_score), ("pr_auc", average_precision_score))
    }


def regression_scores(predicted: Tensor, true: Tensor) -> dict[str, float]:
    """Correlations and errors from two vectors. A correlation is NaN if either vector is constant."""
    predicted, true = predicted.cpu().double(), true.cpu().double()
    errors = predicted - true
    return {
        "pearson": _correlation(predicted, true),
        "spearman": math.nan if errors.isnan().any() else _correlation(_ranks(predicted), _ranks(true)),
        "mae": errors.abs().mean().item(),
        "rmse": errors.square().mean().sqrt().item(),
    }


def _correlation(a: Tensor, b: Tensor) -> float:
    if a.min() == a.max() or b.min() == b.max():
        return math.nan
    a, b = a - a.mean(), b - b.mean()
    return float(((a * b).sum() / a.norm() / b.norm()).clamp(-1, 1))


def _ranks(values: Tensor) -> Tensor:
    """Equal values share the mean of their ranks."""
    _, places, counts = values.unique(return_inverse=True, return_counts=True)
    ranks: Tensor = (counts.cumsum(0) - (counts.double() - 1) / 2)[places]
    return ranks


def _f1_scores(hits: Tensor, predictions: Tensor, support: Tensor) -> dict[str, float]:
    """Every class counts in the macro mean, so one that is neither present nor predicted adds a 0."""
    per_class = _ratio(2 * hits, predictions + support)
    return {
        "f1_micro": _ratio(2 * hits.sum(), predictions.sum() + support.sum()).item(),
        "f1_macro": per_class.mean().item(),
        "f1_weighted": _ratio((per_class * support.cpu()).sum(), support.sum()).item(),
    }


def _class_scores(
    names: Sequence[str], hits: Tensor, predictions: Tensor, support: Tensor
) -> dict[str, float]:
    columns = {
        "precision": _ratio(hits, predictions).tolist(),
        "recall": _ratio(hits, support).tolist(),
        "f1": _ratio(2 * hits, predictions + support).tolist(),
        "support": support.tolist(),
    }
    return {f"{kind}/{name}": values[i] for i, name in enumerate(names) for kind, values in columns.items()}


def _ratio(part: Tensor, count: Tensor) -> Tensor:
    """0 where the count is 0. On the CPU, since not every accelerator has float64."""
    return part.cpu().to(torch.float64) / count.cpu().clamp(min=1)
