"""What a recipe does when it is given one file and no other setting."""

import csv
from pathlib import Path

import numpy as np
import pytest
import yaml

import onward
from commands import recipe
from onward.inference.predict import predict
from recipes.classifying import refusal, write_vectors

Classify, Glow = recipe("classify"), recipe("glow")


def write_rows(labels):
    rows = (f"r{number},{'good ' * (number % 7)}film,{label}\n" for number, label in enumerate(labels))
    Path("t.csv").write_text("id,text,label\n" + "".join(rows))
    return {"train": Path("t.csv"), "vectors": write_vectors(Path("w.vec"))}


def described(examples):
    return [examples.describe(index) for index in range(len(examples))]


def test_a_tenth_of_each_class_is_held_out_and_a_lone_row_is_not():
    task = Classify(**write_rows(["a"] * 79 + ["b"] * 20 + ["c"]))

    train, valid = described(task.data("train")), described(task.data("valid"))

    assert sorted(row.split(": ")[1] for row in valid) == ["a"] * 8 + ["b"] * 2
    assert len({*train, *valid}) == len(train) + len(valid) == 100
    assert "valid: t.csv, 10 rows held out of training (task.valid_size)" in task.summary()
    for index, row in enumerate(valid):  # each still has its own tokens
        assert len(task.data("valid")[index]["input_ids"]) == len(row.split(": ")[2].split())


def test_too_few_rows_are_all_trained_on_and_that_is_said():
    given = write_rows("ab" * 10)
    task = Classify(**given)

    assert (len(task.data("train")), task.data("valid")) == (20, None)
    assert "valid: none, since t.csv has too few rows" in task.summary()
    assert len(Classify(**given, valid_size=2).data("valid")) == 2
    with refusal("too few to validate on 20"):
        Classify(**given, valid_size=20).data("train")


def test_settings_that_were_stored_without_valid_size_keep_all_their_rows():
    task = Classify(**write_rows("ab" * 30), valid=None)

    assert (len(task.data("train")), task.data("valid")) == (60, None)


@pytest.mark.parametrize(
    ("sides", "settings", "levels"),
    [((28, 28), {}, 2), ((64, 64), {}, 3), ((8, 6), {}, 1), ((16, 16), {"depth": [1] * 4}, 4)],
)
def test_glows_levels_follow_the_sides(sides, settings, levels):
    np.save("a.npy", np.random.default_rng(0).integers(256, size=(4, *sides), dtype=np.uint8))

    assert len(Glow(Path("a.npy"), **{"depth": 1, "width": 2} | settings).model().flow.levels) == levels


@pytest.mark.slow
def test_glow_stores_its_levels_and_says_what_each_prediction_is_for():
    np.save("a.npy", np.random.default_rng(0).integers(256, size=(4, 4, 4), dtype=np.uint8))
    Path("orders.txt").write_text("0.7\n0\n")
    settings = {"task": {"train": "a.npy", "depth": 1, "width": 2, "temperatures": [0]}, "threads": 1}
    for steps in (1, 2):
        onward.train("glow", steps=steps, dir="run", activation_checkpointing=False, **settings)

    predict("run", "a.npy", "latents.csv")
    predict("run", "orders.txt", "samples.csv", overrides={"task": {"action": "sample"}})

    def column(path, name):
        return [row[name] for row in csv.DictReader(Path(path).read_text().splitlines())]

    assert yaml.safe_load(Path("run/config.yaml").read_text())["task"]["levels"] == 2
    assert column("latents.csv", "index") == ["0", "1", "2", "3"]
    assert column("samples.csv", "temperature") == ["0.7", "0.0"]
