import math

import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, precision_recall_fscore_support

from onward.recipes.common.scores import multi_label_scores, ranking_scores, single_label_scores


def scikit_learn_f1s(predicted, true, classes):
    return {
        f"f1_{average}": f1_score(true, predicted, labels=range(classes), average=average, zero_division=0)
        for average in ("micro", "macro", "weighted")
    }


@pytest.mark.parametrize("seed", range(3))
def test_multi_label_scores_equal_scikit_learns(seed):
    generator = torch.Generator().manual_seed(seed)
    predicted, true = torch.rand(2, 200, 7, generator=generator) < torch.linspace(0.1, 0.7, 7)
    predicted[:, [0, 2]] = False
    true[:, [1, 2]] = False

    assert multi_label_scores(predicted, true) == pytest.approx(
        scikit_learn_f1s(predicted, true, 7), abs=1e-12
    )


@pytest.mark.parametrize("seed", range(3))
def test_single_label_scores_equal_scikit_learns(seed):
    generator = torch.Generator().manual_seed(seed)
    true = torch.randint(0, 4, (200,), generator=generator)  # 4 and 5 are never present
    predicted = torch.randint(1, 5, (200,), generator=generator)  # 0 and 5 are never predicted

    scores = single_label_scores(predicted, true, classes=6)

    expected = {"accuracy": accuracy_score(true, predicted), **scikit_learn_f1s(predicted, true, 6)}
    assert scores == pytest.approx(expected, abs=1e-12)
    assert scores["f1_micro"] == scores["accuracy"] > 0


@pytest.mark.parametrize("multi_label", [True, False])
def test_each_classes_scores_equal_scikit_learns(multi_label):
    generator, names = torch.Generator().manual_seed(0), list("abcdef")
    true = torch.randint(0, 4, (200, 2), generator=generator)
    predicted = torch.randint(1, 5, (200, 2), generator=generator)
    if multi_label:
        predicted, true = (torch.eye(6).bool()[ids].any(dim=1) for ids in (predicted, true))
        scores = multi_label_scores(predicted, true, names)
    else:
        predicted, true = predicted[:, 0], true[:, 0]
        scores = single_label_scores(predicted, true, 6, names)

    expected = precision_recall_fscore_support(true, predicted, labels=range(6), zero_division=0)
    for kind, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [scores[f"{kind}/{name}"] for name in names] == pytest.approx(values, abs=1e-12)


def test_an_undefined_f1_is_zero():
    nothing = torch.zeros(5, 3, dtype=torch.bool)
    assert multi_label_scores(nothing, nothing) == {"f1_micro": 0, "f1_macro": 0, "f1_weighted": 0}


def by_definition(scores, is_positive):
    """The share of pairs in the right order, and the mean precision at each positive."""
    positive, negative = scores[is_positive, None], scores[~is_positive]
    roc = ((positive > negative) + (positive == negative) / 2).double().mean()
    reached = scores >= positive
    return torch.stack([roc, ((reached & is_positive).sum(1).double() / reached.sum(1)).mean()])


def test_ranking_scores_follow_their_definitions_with_ties_and_absent_classes():
    generator = torch.Generator().manual_seed(0)
    true = torch.randint(0, 3, (200,), generator=generator)  # 3 is never present
    scores = (torch.rand(200, 4, generator=generator) * 5 + torch.eye(4)[true]).round()
    each = torch.stack([by_definition(scores[:, index], true == index) for index in range(3)])

    assert list(ranking_scores(scores, true).values()) == pytest.approx(each.mean(0).tolist())
    for two_classes in (scores[:, 1], scores[:, :2].bfloat16()):
        found = ranking_scores(two_classes, (true == 1).long())
        assert [found["roc_auc"], found["pr_auc"]] == pytest.approx(each[1].tolist())


@pytest.mark.parametrize(("scores", "true"), [([0.1, 0.2], [1, 1]), ([0.1, math.nan], [0, 1])])
def test_undefined_ranking_scores_are_nan(scores, true):
    found = ranking_scores(torch.tensor(scores), torch.tensor(true))
    assert [math.isnan(value) for value in found.values()] == [True, True]
