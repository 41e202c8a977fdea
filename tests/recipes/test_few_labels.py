"""`task.train_size`, with each class in proportion."""

from pathlib import Path

import numpy as np
import torch

from commands import recipe
from onward.recipes.common.stratified import stratified
from onward.recipes.ehr.blueprint import MASK
from recipes.classifying import refusal
from recipes.test_spectrogram import spectrogram, write_classes

LABELS = np.random.default_rng(0).permutation(np.repeat([7, 3, 5], [800, 190, 10]))


def test_each_class_keeps_its_share_and_one_at_least():
    counts = {
        size: np.unique(LABELS[stratified(LABELS, size, 1)], return_counts=True)[1].tolist()
        for size in (3, 11, 200, 5000)
    }

    assert counts == {3: [1, 1, 1], 11: [2, 1, 8], 200: [38, 2, 160], 5000: [190, 10, 800]}
    with refusal("task.train_size is 2, too few for an example of each of 3 classes"):
        stratified(LABELS, 2, 0)


def test_the_seed_alone_decides_and_a_smaller_choice_lies_within_a_larger():
    small, large, other = (set(stratified(LABELS, *each)) for each in ((20, 0), (50, 0), (20, 1)))

    assert small < large and len(small & other) < 5
    assert stratified([0, 1] * 10, 4, 0).tolist() == [1, 8, 18, 19]  # stored runs rely on it


def test_ehr_caps_the_training_patients_alone():
    rows = [
        f"p{n},{code},{visit}" for n in range(300) for visit, code in enumerate(["a", "ill"[n % 10 :] + "."])
    ]
    Path("events.csv").write_text("\n".join(["patient,code,visit", *rows]))
    tasks = [
        recipe("ehr")(Path("events.csv"), outcome=["ill."], **settings)
        for settings in ({}, {"train_size": 20}, {"train_size": 20, "train_seed": 1})
    ]
    whole, first, second = (task.data("train").histories for task in tasks)

    for few in (first, second):
        assert len(few.patients) == 20 and few.labels.sum() == round(20 * whole.labels.mean()) > 0
    assert set(whole.patients) > set(first.patients) != set(second.patients)
    assert len({tuple(task.data("test").histories.patients) for task in tasks}) == 1


def test_spectrogram_draws_by_class_under_a_seed_and_as_released_without():
    write_classes(["a", "b", "c"], files=2)

    def chosen(**settings):
        return spectrogram("data", mode="finetune", train_size=6, **settings).data("train").windows.table

    draws = [chosen(train_seed=seed) for seed in range(3)]

    assert all(table[:, 2].tolist() == [0, 0, 1, 1, 2, 2] for table in draws)
    assert len({table.tobytes() for table in draws}) == 3
    assert [6 * trace + start // 128 for trace, start, _ in chosen()] == sorted(
        np.random.RandomState(0).permutation(36)[:6]
    )


def test_the_next_visit_head_reads_a_hidden_code_after_the_history():
    Path("events.csv").write_text("patient,code,visit\np,a,1\np,b,2\np,c,2\nq,a,1\n")
    Path("labels.csv").write_text("patient,label\np,1\nq,0\n")
    sizes = {"layers": 1, "heads": 2, "width": 16}
    task = recipe("ehr")(
        Path("events.csv"), labels=Path("labels.csv"), held_out=(0, 0), head="next_visit", **sizes
    )
    model, data = task.model().eval(), task.inputs(Path("events.csv"))

    found = task.predict(model, task.collate(list(data)))

    for row, (codes, visits) in enumerate([([3, 4, 5, MASK], [1, 2, 2, 3]), ([3, MASK], [1, 2])]):
        (states,) = model.bert(torch.tensor([codes]), token_type_ids=torch.tensor([visits]))[0]
        logit = model.classifier(model.bert.pooler(states[None, -1:]))[0, 0]
        torch.testing.assert_close(found["probability"][row], logit.sigmoid())
        torch.testing.assert_close(found["embedding"][row], states[:-1].mean(0))
    assert task.lengths(data) == [4, 2]
    task.initialize(model, None)
    assert task.predict(model, task.collate(list(data)))["probability"].tolist() == [0.5, 0.5]
