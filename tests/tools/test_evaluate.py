import json
from pathlib import Path

import pytest
import torch

import buckets
from commands import cli, evaluate
from onward import OnwardError, load, train
from processes import command, onward, together
from runs import contents, metrics, saved
from tools.using import Timed, assert_same_weights, train_words
from trainer.toy import Toy


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"slices": 3}, {"ema": 0.9, "precision": "bf16", "freeze": "0"}])
def test_the_scores_are_the_logged_ones_to_the_last_bit(settings):
    train(Timed(peak=7), dir="run", steps=14, eval={"every": 1}, **settings)
    logged, before = {row["step"]: row for row in metrics("run", "valid")}, contents("run")
    (test,) = metrics("run", "test")
    test["step"] = test.pop("checkpoint")
    torch.set_num_threads(2)

    for step in saved("run"):
        assert evaluate("run", "--checkpoint", step) == logged[step]
    assert evaluate("run", "--split=test") == test
    cli("export", "run", "--out", "out")
    assert evaluate("out") == logged[7]
    assert contents("run") == before


def test_a_checkpoint_is_scored_with_the_settings_of_its_own_time():
    train(Toy(peak=7), dir="run", steps=8)
    train(Toy(peak=7), dir="run", steps=9, batch_size=3, accept_changes=True)

    assert evaluate("run") == next(row for row in metrics("run", "valid") if row["step"] == 7)


@pytest.mark.slow
def test_json_is_alone_and_the_same_on_two_processes_and_data_may_move():
    train_words("run")
    Path("words.txt").rename("moved.txt")
    arguments = "eval", "run", "--json", "--checkpoint", "last", "task.valid=moved.txt"

    alone = onward(*arguments).ok()

    assert json.loads(alone.out) == metrics("run", "valid")[-1]
    assert "building" in alone.err
    assert [outcome.out for outcome in together(2, command, *arguments).ok()] == [alone.out, ""]


def test_bad_input_is_refused():
    train_words("run")
    cli("export", "run", "--out", "out")

    for arguments, message in [
        (("run", "--split=vaild"), "Did you mean valid?"),
        (("run", "--split=test"), "has no test data"),
        (("run", "--checkpoint=99"), "Choose from: last, best"),
        (("run", "task.vaild=x"), "Did you mean task.valid?"),
        (("out", "--checkpoint=best"), "is an export, which holds one set of weights"),
        (("nowhere",), "is not a run folder or an export"),
    ]:
        with pytest.raises(OnwardError, match=message):
            evaluate(*arguments)


def test_a_run_and_an_export_may_be_in_a_bucket(monkeypatch):
    buckets.keep_to_loopback(monkeypatch)
    place = buckets.new_place(monkeypatch)
    model = train_words("run").model
    buckets.upload(Path("run"), f"{place}/run")

    cli("export", f"{place}/run", "--out", f"{place}/out")
    cli("export", f"{place}/run", "--out", f"{place}/out")
    for source in ("run/assets/letters.txt", "words.txt"):
        cli("predict", f"{place}/out", source, "--out", f"{place}/a.csv")
    with pytest.raises(OnwardError, match="is there already"):
        cli("predict", "run", "words.txt", "--out", f"{place}/out/letters.txt")
    cli("predict", "run", "words.txt", "--out", "a.csv")

    assert buckets.get(f"{place}/a.csv") == Path("a.csv").read_bytes()
    assert evaluate(f"{place}/run") == evaluate("run")
    assert_same_weights(load(f"{place}/out"), model)
