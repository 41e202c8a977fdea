import math
from pathlib import Path

import pytest
import torch

from onward import seeds
from onward.recipes.translate.adversary import criterion
from onward.recipes.translate.vocabulary import UNKNOWN
from recipes.classifying import refusal
from recipes.translating import batch_of, lively_model, translate

FORCING = [
    {"criterion": name, "words": ["EINS", "ZWEI"], "where": where, "avoid": avoid}
    for name in ("force_words", "force_words_hinge")
    for where, avoid in (("all", False), ("any", True), ("first", False))
]


def attacked(rows=range(5), task_settings=None, **adversary):
    task = translate(adversary=adversary or True, **task_settings or {})
    model, batch = lively_model(task), batch_of(task, rows)
    return task, model, batch, task._adversary.attack(model, batch.source, batch.target).ids


@pytest.mark.parametrize(
    "settings", [{"criterion": "cross_entropy"}, {"criterion": "all_bad_words"}, *FORCING]
)
def test_each_criterion_equals_its_formula(settings):
    task, model, batch, _ = attacked(**settings)
    logits, target, words = model(batch.source, batch.target), batch.target, task._adversary._words

    def cost(scores, token):
        chances = scores.softmax(0).tolist()
        wanted = [w for w in range(len(scores)) if (w in words) != settings.get("avoid", False)]
        rivals = [scores[w].item() for w in range(len(scores)) if w not in wanted]
        return {
            "cross_entropy": lambda: math.log(chances[token]),
            "all_bad_words": lambda: -math.log(1 - chances[token]),
            "force_words": lambda: -math.log(sum(chances[w] for w in wanted)),
            "force_words_hinge": lambda: max(0, 1 + max(rivals) - scores[wanted].max().item()),
        }[settings["criterion"]]()

    sentences = target.places // target.previous.shape[1]
    costs = [list(map(cost, logits[sentences == row], target.ids[sentences == row])) for row in range(5)]
    pooled = {"all": sum, "any": min, "first": lambda row: row[0]}[settings.get("where", "all")]
    assert criterion(task.adversary, logits, target, words).item() == pytest.approx(sum(map(pooled, costs)))


@pytest.mark.parametrize("architecture", ["transformer", "lstm"])
def test_the_gradient_matches_finite_differences_without_dropout_and_touches_no_weight(architecture):
    task, model, batch, _ = attacked(task_settings={"architecture": architecture, "dropout": 0.5})
    embedded = model.embed(batch.source)
    direction = torch.randn_like(embedded)
    above, below = (
        criterion(
            task.adversary, model(batch.source, batch.target, embedded + step * direction), batch.target, None
        )
        for step in (1e-6, -1e-6)
    )

    gradient = task._adversary.gradient(model.train(), batch.source, batch.target)

    assert (gradient * direction).sum().item() == pytest.approx((above - below).item() / 2e-6, rel=1e-5)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("settings", [{}, {"per_distance": True}, {"gradient": "sign"}, {"gradient": "unit"}])
def test_brute_force_matches_a_double_loop(settings):
    task, model, batch, swapped = attacked(swaps=2, **settings)
    gradient, table = task._adversary.gradient(model, batch.source, batch.target), model.source_table()

    def gain(row, place, old, new):
        step = table[old] - table[new]
        return (gradient[row, place] @ step / (step.norm() if settings.get("per_distance") else 1)).item()

    for row, expected in enumerate(batch.source.ids.tolist()):
        best = [
            max((gain(row, place, old, new), place, new) for new in range(UNKNOWN, len(table)) if new != old)
            for place, old in enumerate(expected)
            if old > UNKNOWN
        ]
        for value, place, new in sorted(best)[-2:]:
            expected[place] = new if value > 0 else expected[place]
        assert swapped[row].tolist() == expected


@pytest.mark.parametrize("settings", [{}, {"name": "random"}, {"name": "random", "temperature": 0.5}])
def test_no_more_words_change_than_allowed_and_never_a_reserved_one(settings):
    _, _, batch, swapped = attacked(range(40), swaps=2, iterations=2, forbidden=["<unk>", "drei"], **settings)

    changed = swapped != batch.source.ids

    assert changed.sum(1).max() in (3, 4)
    assert batch.source.ids[changed].min() > UNKNOWN < swapped[changed].min()


def test_candidates_are_the_union_of_neighbours_alternatives_and_allowed_words_less_the_forbidden():
    Path("alternatives").write_text("eins zwei drei unheard\n\nunheard vier\n")
    limits = {"allowed": ["<unk>"], "forbidden": ["drei"], "neighbours": 1}
    task = translate(adversary=limits, alternatives=Path("alternatives"))
    eins, zwei, acht = task._languages.source.ids(["eins", "zwei", "acht"])
    table = torch.randn(len(task._languages.source), 8)
    table[acht] = table[eins] + 0.01

    may = task._adversary._candidates(torch.tensor([[eins]]), table)

    assert set(may[0, 0].nonzero()[:, 0].tolist()) == {UNKNOWN, zwei, acht}


def test_the_loss_mixes_clean_and_attacked_after_the_warm_up(monkeypatch):
    task, model, batch, swapped = attacked(weight=0.25)
    plain = translate()
    clean = plain.loss(model.train(), batch).terms["clean"]

    monkeypatch.setattr(seeds, "_moment", seeds.Moment(0, 0))
    assert dict(task.loss(model, batch).terms) == {"clean": clean, "adversarial": 0}
    monkeypatch.setattr(seeds, "_moment", seeds.Moment(9, 1))
    assert dict(translate(adversary={"weight": 0}).loss(model, batch).terms) == {
        "clean": clean,
        "adversarial": 0,
    }
    mixed = dict(task.loss(model, batch).terms)
    batch.source.ids = swapped
    assert mixed == {"clean": 0.75 * clean, "adversarial": 0.25 * plain.loss(model, batch).terms["clean"]}


def test_a_word_that_the_vocabulary_lacks_is_refused():
    with refusal("task.adversary.forbidden holds 'neun'"):
        translate(adversary={"forbidden": ["neun"]}).data("train")
