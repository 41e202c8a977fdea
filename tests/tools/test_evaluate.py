import json
from pathlib import Path

import pytest
import torch

import buckets
from onward import OnwardError, load, train
from onward.inference.evaluate import evaluate
from onward.inference.export import export_run
from onward.inference.predict import predict
from processes import command, onward, together
from runs import contents, metrics, saved
from tools.using import Timed, assert_same_weights, train_words
from trainer.toy import Toy


@pytest.mark.parametrize("settings", [{"slices": 3}, {"ema": 0.9, "precision": "bf16", "freeze": "0"}])
def test_the_scores_are_the_logged_ones_to_the_last_bit(settings):
    train(Timed(peak=7), dir="run", steps=14, eval={"every": 1}, **settings)
    logged, before = {row["step"]: row for row in metrics("run", "valid")}, contents("run")
    (test,) = metrics("run", "test")
    test["step"] = test.pop("checkpoint")
    torch.set_num_threads(2)

    for step in saved("run"):
        assert evaluate("run", which=str(step)) == logged[step]
    assert evaluate("run", "test") == test
    export_run("run", "out", None)
    assert evaluate("out") == logged[7]
    assert contents("run") == before


def test_a_checkpoint_is_scored_with_the_settings_of_its_own_time():
    train(Toy(peak=7), dir="run", steps=8)
    train(Toy(peak=7), dir="run", steps=9, batch_size=3, accept_changes=True)

    assert evaluate("run") == next(row for row in metrics("run", "valid") if row["step"] == 7)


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
    export_run("run", "out", None)

    for arguments, message in [
        (("run", "vaild"), "Did you mean valid?"),
        (("run", "test"), "has no test data"),
        (("run", "valid", "99"), "Choose from: last, best"),
        (("run", "valid", None, {"task": {"vaild": "x"}}), "Did you mean task.valid?"),
        (("out", "valid", "best"), "is an export, which holds one set of weights"),
        (("nowhere",), "is not a run folder or an export"),
    ]:
        with pytest.raises(OnwardError, match=message):
            evaluate(*arguments)


def test_a_run_and_an_export_may_be_in_a_bucket(monkeypatch):
    buckets.keep_to_loopback(monkeypatch)
    place = buckets.new_place(monkeypatch)
    model = train_words("run").model
    buckets.upload(Path("run"), f"{place}/run")

    export_run(f"{place}/run", f"{place}/out", None)
    export_run(f"{place}/run", f"{place}/out", None)
    for source in ("run/assets/letters.txt", "words.txt"):
        predict(f"{place}/out", source, f"{place}/a.csv")
    with pytest.raises(OnwardError, match="is there already"):
        predict("run", "words.txt", f"{place}/out/letters.txt")
    predict("run", "words.txt", "a.csv")

    assert buckets.get(f"{place}/a.csv") == Path("a.csv").read_bytes()
    assert evaluate(f"{place}/run") == evaluate("run")
    assert_same_weights(load(f"{place}/out"), model)
