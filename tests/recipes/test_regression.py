import csv
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

import onward
from commands import recipe
from onward.recipes.common.numbers import read_numbers
from onward.recipes.common.rows import LabelColumn
from onward.recipes.common.scores import regression_scores
from processes import call, command
from recipes.classifying import refusal, write_vectors
from recipes.tiny_gpt import make_tiny_gpt
from runs import assert_same_run, metrics, starts
from tiny_encoder import make_tiny_encoder

Classify, Gpt = recipe("classify"), recipe("gpt")


def write_prices(path, count, seed=0):
    """Each "good" in either text adds 50,000."""
    chance, rows = random.Random(seed), []
    for number in range(count):
        a, b = (" ".join(chance.choices(["good", "bad"], k=2)) for _ in range(2))
        rows.append([f"r{number}", a, b, 200_000 + 50_000 * f"{a} {b}".count("good") + chance.randrange(999)])
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([["id", "a", "b", "label"], *rows])
    return rows


def succeeds(*arguments):
    try:
        command(*arguments)
    except SystemExit as ending:
        assert not ending.code


def numbers(*cells):
    return read_numbers(LabelColumn(Path("t.csv"), cells, lambda row: f"line {row + 1}")).tolist()


def test_the_scores_equal_scipys_with_ties_and_far_from_zero():
    chance = np.random.default_rng(0)
    true = 1e9 + chance.integers(6, size=200)
    predicted = (true + chance.normal(size=200)).round(1)

    scores = regression_scores(torch.tensor(predicted), torch.tensor(true))

    assert scores == pytest.approx(
        {
            "pearson": stats.pearsonr(predicted, true).statistic,
            "spearman": stats.spearmanr(predicted, true).statistic,
            "mae": np.abs(predicted - true).mean(),
            "rmse": np.sqrt(np.square(predicted - true).mean()),
        },
        rel=1e-9,
    )
    assert math.isnan(regression_scores(torch.full((3,), 0.1), torch.arange(3.0))["pearson"])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2.500", "5.000", "3"], [2.5, 5, 3]),
        (["3,5", "1.200,5", "-2"], [3.5, 1200.5, -2]),
        (["$1,200.50", "950", "1 000", "1e-3"], [1200.5, 950, 1000, 0.001]),
        ([1.234, 950], [1.234, 950]),
        (["950", "1,200"], "line 2: the label '1,200' may be 1200 or 1.2"),
        (["950", "1.200"], "line 2: the label '1.200' may be 1.2 or 1200"),
        (["1.5", "2,5"], "line 2: the label '2,5' has a decimal comma"),
        *((["1", cell], "is not a number") for cell in ("", None, "nan", "1e999", True, [1], "high")),
    ],
)
def test_numbers_are_read_in_either_style_or_refused(cells, expected):
    if isinstance(expected, list):
        assert numbers(*cells) == expected
    else:
        with refusal(expected):
            numbers(*cells)


@pytest.mark.parametrize("name", ["classify", "gpt"])
def test_dozens_of_whole_numbers_are_asked_about(name):
    write_prices("t.csv", 40)
    given = {"train": Path("t.csv"), "text": ["a", "b"]}

    def faults(**settings):
        if name == "classify":
            task = Classify(**given, vectors=write_vectors(Path("w.vec")), **settings)
        else:
            task = Gpt(**given, mode="entailment", pretrained=make_tiny_gpt("tiny"), **settings)
        task.data("train")
        return " ".join(task.data_faults())

    assert "40 different numbers" in faults() and "task.regression=true" in faults()
    assert faults(regression=False) == faults(regression=True) == ""


def test_a_row_of_totals_is_a_fault():
    Path("t.csv").write_text("text,label\ngood,10.5\nbad,20\nfilm,5\nTotal,35.5\n")
    task = Classify(Path("t.csv"), vectors=write_vectors(Path("w.vec")), regression=True)
    task.data("train")

    assert "t.csv, line 5: the label is the sum of all above it" in task.data_faults()[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["classify", "gpt"])
def test_prices_are_learnt_resumed_scored_and_predicted_in_their_own_units(name):
    write_prices("train.csv", 80)
    rows = write_prices("test.csv", 30, seed=1)

    def whole_story():
        task = {"train": "train.csv", "test": "test.csv", "text": ["a", "b"], "regression": True}
        if name == "classify":
            task |= {"model": str(make_tiny_encoder(Path("tiny")))}
        else:
            task |= {"model": make_tiny_gpt("tiny"), "mode": "similarity", "lm_weight": 0, "dropout": 0}
        settings = {"task": task, "threads": 1, "batch_size": 24, "eval.every": 20, "optimizer.lr": 5e-3}
        settings |= {"schedule": {"name": "constant", "warmup": 0}, "seed": 0}
        onward.train(name, steps=60, dir="whole", **settings)
        onward.train(name, steps=20, dir="resumed", **settings)
        onward.train("resumed", steps=60)
        succeeds("export", "whole", "--out", "out")
        Path("train.csv").unlink()
        succeeds("predict", "out", "test.csv", "--out", "p.jsonl")
        succeeds("eval", "out", "--split", "test", "--json")

        model = transformers.AutoModelForSequenceClassification.from_pretrained("out")
        inputs = transformers.AutoTokenizer.from_pretrained("out")(*rows[0][1:3], return_tensors="pt")
        return model(**inputs).logits[0].tolist()

    outcome = call(whole_story).ok()

    assert starts("resumed") == [0, 20]
    assert_same_run("resumed", "whole")
    answers = [json.loads(line) for line in Path("p.jsonl").read_text().splitlines()]
    assert [[row["id"], row["a"], row["b"]] for row in answers] == [row[:3] for row in rows]
    predicted = np.array([row["label" if name == "classify" else "prediction"] for row in answers])
    true, scores = np.array([row[3] for row in rows]), json.loads(outcome.out.splitlines()[-1])
    assert scores["pearson"] == metrics("whole", "test")[0]["pearson"] > 0.8
    assert scores["pearson"] == pytest.approx(stats.pearsonr(predicted, true).statistic)
    assert scores["mae"] == pytest.approx(np.abs(predicted - true).mean(), rel=1e-5)
    assert scores["mae"] < 25_000
    if name == "classify":
        config = json.loads(Path("out/config.json").read_text())
        assert outcome.value[0] * config["label_std"] + config["label_mean"] == pytest.approx(predicted[0])
    else:
        assert outcome.value == []  # transformers has made up no head
