import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from commands import cli, recipe
from onward import OnwardError, load, train
from processes import command, onward, together
from runs import contents
from tools.using import WORDS, Words, train_words


@pytest.fixture
def run():
    train_words("run")
    Path("words.txt").rename("new.txt")


def rows_of(path, separator=","):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=separator))


def test_each_format_keeps_the_order_and_every_bit_of_the_numbers(run):
    for out in ("a.csv", "deep/a.TSV", "a.jsonl"):
        cli("predict", "run", "new.txt", "--out", out, "eval.batch_size=1")
    rows = list(map(json.loads, Path("a.jsonl").read_text().splitlines()))
    task, model = Words(), load("run")
    task.letters = "abcd"

    assert [row["word"] for row in rows] == WORDS != sorted(WORDS, key=len)
    for row in rows:
        expected = task.predict(model, task.collate([row["word"]]))["embedding"][0]
        assert torch.equal(torch.tensor(row["embedding"]), expected)
    assert rows_of("a.csv") == rows_of("deep/a.TSV", "\t")
    assert [json.loads(row["embedding"]) for row in rows_of("a.csv")] == [row["embedding"] for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("streams", ["false", "true"])
def test_the_bytes_are_the_same_on_any_number_of_processes(run, streams):
    cli("predict", "run", "new.txt", "--out", "one.csv", f"task.streams={streams}")
    team = together(3, command, "predict", "run", "new.txt", "--out", "three.csv", f"task.streams={streams}")

    assert team.ok().err.count("Wrote 18 rows to three.csv.") == 1
    assert Path("three.csv").read_bytes() == Path("one.csv").read_bytes()
    assert [row["word"] for row in rows_of("one.csv")] == WORDS


FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r=1"]
TEXTS = ["-1", "", 'a "b",\tc;=1', "two\nlines", "a\rb", "naïve 🙂"]
VALUES = [-1, np.float32(-0.1), torch.tensor(-0.5).bfloat16(), True, None, ["=a", "é"], {"k": np.int8(1)}]


def predict_with(monkeypatch, columns, count, out):
    """Predict for `count` words in one batch, with a task whose predictions are `columns()`."""
    monkeypatch.setattr(Words, "predict", lambda *_: columns())
    Path("in.txt").write_text("a\n" * count)
    cli("predict", "run", "in.txt", "--out", out, f"eval.batch_size={count}")


@pytest.mark.parametrize(("file", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_text_stays_text_and_numbers_stay_numbers(run, monkeypatch, file, separator):
    cells = FORMULAS + TEXTS + VALUES
    predict_with(monkeypatch, lambda: {"=name": cells}, len(cells), file)
    predict_with(monkeypatch, lambda: {"a": ["=1"], "b": [float("nan")]}, 1, "a.jsonl")

    assert [row["'=name"] for row in rows_of(file, separator)] == [
        *(f"'{formula}" for formula in FORMULAS),
        *TEXTS,
        *("-1", "-0.1", "-0.5", "true", "", '["=a", "é"]', '{"k": 1}'),
    ]
    assert Path("a.jsonl").read_text() == '{"a": "=1", "b": "NaN"}\n'


def test_a_refusal_leaves_every_file_as_it_was(run):
    Path("old.csv").write_text("precious")
    Path("link.csv").symlink_to("old.csv")
    Path("folder.csv").mkdir()
    Path("empty.txt").touch()
    Path("to-checkpoint.csv").symlink_to("run/checkpoints/step-00000004/a.csv")
    os.mkfifo("pipe.csv")
    for out in ("own.csv", "edited.csv"):
        cli("predict", "run", "new.txt", "--out", out)
    Path("edited.csv").write_text(Path("edited.csv").read_text().replace("a", "b"))
    Path("late.txt").write_text("a\n" * 9 + "!")
    before = contents(".")

    for source, out, message in [
        ("old.csv", "./old.csv", "is the input"),
        ("link.csv", "old.csv", "is the input"),
        ("new.txt", "a.xlsx", "ends in .csv, .tsv, .jsonl"),
        ("new.txt", "folder.csv", "is a folder"),
        ("new.txt", "pipe.csv", "is no ordinary file"),
        ("new.txt", "old.csv", "is there already"),
        ("new.txt", "link.csv", "is there already"),
        ("new.txt", "edited.csv", "is not as `onward predict` wrote it"),
        ("new.txt", "run/metrics.jsonl", "metrics.jsonl belongs to the run"),
        ("new.txt", "run/assets/new.txt", "assets belongs to the run"),
        ("new.txt", "to-checkpoint.csv", "checkpoints belongs to the run"),
        ("missing.txt", "own.csv", "does not exist"),
        ("empty.txt", "own.csv", "is empty"),
        ("late.txt", "own.csv", "each with one entry per example"),
    ]:
        with pytest.raises(OnwardError, match=message):
            cli("predict", "run", source, "--out", out)
    with pytest.raises(OnwardError, match=r"the run's task\.train"):
        cli("predict", "run", "new.txt", "--out", "own.csv", "task.train=own.csv")
    assert contents(".") == before


def test_earlier_predictions_and_an_empty_file_are_replaced_also_through_a_link(run):
    Path("run/a.txt").touch()
    Path("link.txt").symlink_to("run/a.txt")

    for word, out in [("a", "run/a.txt"), ("b", "run/a.txt"), ("c", "link.txt")]:
        Path("in.txt").write_text(word)
        cli("predict", "run", "in.txt", "--out", out)
        assert Path("link.txt").read_text() == Path("run/a.txt").read_text() == f"{word}\n"


def test_a_file_that_appears_during_the_work_is_left(run, monkeypatch):
    before = contents(".")

    with pytest.raises(OnwardError, match="is there already"):
        predict_with(monkeypatch, lambda: {"written": [Path("a.csv").write_text("mine")]}, 1, "a.csv")

    assert contents(".") == before | {Path("a.csv"): b"mine", Path("in.txt"): b"a\n"}


@pytest.mark.slow
def test_digits_reads_rows_of_pixels():
    train("digits", dir="run", steps=50, threads=1)
    rows = np.column_stack(load_digits(return_X_y=True))[::9]
    np.savetxt("in.csv", rows[:, :-1], "%d", ",", header="pixels", comments="")
    np.savetxt("labelled.csv", rows, "%d", ",")

    cli("predict", "run", "in.csv", "--out", "out.csv")

    assert np.mean([int(row["digit"]) for row in rows_of("out.csv")] == rows[:, -1]) > 0.6
    assert "line 1: give 64 numbers" in onward("predict", "run", "labelled.csv", "--out", "a.csv").refused()


PIXELS = ["3"] * 64


@pytest.mark.parametrize("row", [";".join(PIXELS), "\t".join(PIXELS), '"' + '","'.join(PIXELS) + '",'])
def test_digits_reads_rows_as_spreadsheets_save_them(row):
    Path("in.csv").write_text(f"Scans\n\npixel 1,pixel 2\n{row}\n,,,\n{row}\n")

    assert recipe("digits")().inputs(Path("in.csv")).flatten(1).tolist() == [[3 / 16] * 64] * 2


@pytest.mark.parametrize("cell", ["NaN", "n/a", "", "17", "-1"])
def test_a_first_row_with_a_bad_cell_is_not_taken_for_a_header(cell):
    Path("in.csv").write_text(",".join([cell, *PIXELS[1:]]) + "\n" + ",".join(PIXELS))

    with pytest.raises(OnwardError, match=f"line 1: .* not the cell '{cell}'"):
        recipe("digits")().inputs(Path("in.csv"))
