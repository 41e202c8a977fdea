import json
import math
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import ConcatDataset, Subset

import internals
import toy
from onward.tools.log_search import training_rows_around
from processes import call, onward, script, together
from runs import checkpoint, contents, events, metrics, saved, to_line
from trainer.toy import train, trained

LINE = Path(__file__).with_name("line.py")


def replayed(folder, step, *arguments):
    return json.loads(onward("replay", folder, "--step", step, "--json", *arguments).ok().out)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One run twice: with a row for every four steps and few checkpoints, and with a row for each step."""
    parent = tmp_path_factory.mktemp("replay")
    trained(parent / "run", slices=2).ok()
    trained(parent / "each", slices=2, log={"every": 1}).ok()
    before = contents(parent)
    yield parent
    assert contents(parent) == before


@pytest.mark.slow
@pytest.mark.parametrize(("step", "start"), [(1, None), (14, None), (15, 14), (18, 14), (28, 24)])
def test_a_step_comes_out_as_it_was_logged(runs, step, start):
    assert saved(runs / "run") == [14, 24, 27, 28]
    rows = {row["step"]: row for row in metrics(runs / "each", "train")}

    found = replayed(runs / "run", step)

    assert (found["checkpoint"], found["confirmed"], found["loss"]) == (start, True, rows[step]["loss"])
    assert found["row"]["logged"] == metrics(runs / "run", "train")[(step - 1) // 4]["loss"]
    assert all(loss == rows[int(at)]["loss"] for at, loss in found["losses"].items())
    assert [example["number"] for example in found["examples"]] == rows[step]["ids"]
    assert list(found["gradient_norms"]) == ["0", "1", "3"]
    assert math.hypot(*found["gradient_norms"].values()) == pytest.approx(rows[step]["grad_norm"])
    assert os.listdir() == []


@pytest.mark.slow
def test_losses_and_gradients_are_those_worked_out_by_hand():
    onward("train", f"{LINE}:Line", "dir=run", "checkpoint.every=1", "checkpoint.keep=9").ok()
    weights = load_file(checkpoint("run", 2) / "model.safetensors")
    slope, bias = float(weights["weight"]), float(weights["bias"])

    found = replayed("run", 3)

    errors = {
        each["number"]: slope * each["number"] + bias - 2 * each["number"] for each in found["examples"]
    }
    assert [each["loss"] for each in found["examples"]] == pytest.approx(
        [e**2 for e in errors.values()], 1e-4
    )
    by_hand = {
        "weight": abs(sum(2 * e * x for x, e in errors.items())) / 4,
        "bias": abs(sum(errors.values())) / 2,
    }
    assert found["gradient_norms"] == pytest.approx(by_hand, 1e-4)


@pytest.mark.slow
def test_the_text_points_to_the_step_of_a_spike_and_keeps_the_data_harmless():
    onward("train", f"{LINE}:Line", "dir=run", "task.wrong=1000").ok()

    (step,) = re.findall(r"give --step ([0-9]+)", onward("replay", "run", "--step", 5).ok().out)
    text = onward("replay", "run", "--step", step).ok().out

    assert "Confirmed: the logged loss of steps 1 to 5" in text
    assert re.search(r"loss +example\n.* 7 +row 7\\n\\x1b\[2J\n", text)


def test_the_step_that_ended_a_run_with_nan_can_be_replayed():
    assert onward("train", f"{LINE}:Line", "dir=run", "task.wrong=nan").status == 1
    (step,) = re.findall(r"step ([0-9]+)", events("run", "fail")[0]["reason"])

    found = replayed("run", step)

    assert (found["loss"], found["confirmed"]) == ("NaN", None)
    assert [each["number"] for each in found["examples"] if each["loss"] == "NaN"] == [7]


@pytest.mark.parametrize("order", [("save", "fail"), ("fail", "save")])
def test_a_failed_run_ends_where_it_failed_whenever_its_last_save_was_done(order):
    assert onward("train", f"{LINE}:Line", "dir=run", "task.wrong=nan").status == 1
    rows = [row for kind in ("start", "timing", *order) for row in events("run", kind)]
    Path("run/events.jsonl").write_bytes(b"".join(map(to_line, rows)))

    assert "as far as step 4" in onward("replay", "run", "--step", 5).refused()
    assert json.loads(onward("status", "run", "--json").out)["state"] == "failed"


@pytest.mark.slow
def test_changes_between_the_checkpoint_and_the_step_are_made_again():
    plateau = {"schedule": {"name": "plateau", "patience": 1, "metric": "closeness"}, "eval.every": 2}
    trained("run", kill_at=("step", 5), **plateau).killed()
    trained("run", kill_at=("step", 11), accept_changes=True, batch_size=4, **plateau).killed()
    onward("train", "run", "optimizer.name=sgd", "skip_steps=21", "--accept-changes").ok()
    assert len({row["lr"] for row in metrics("run", "train")[3:6]}) > 1
    for step in saved("run")[:-1]:
        shutil.rmtree(checkpoint("run", step))

    found = replayed("run", 21)

    assert (found["checkpoint"], found["confirmed"], found["loss"]) == (None, True, None)
    assert list(found["losses"]) == ["22", "23", "24"]


@pytest.mark.slow
def test_a_replay_neither_goes_back_past_new_data_nor_takes_it_for_the_old():
    settings = {"checkpoint.keep": 99, "task.editions": {"train": 1, "valid": 1}}
    trained("run", kill_at=("step", 11), checkpoint={"keep": 99}).killed()
    onward("train", "run", *(f"{key}={value}" for key, value in settings.items()), "--accept-changes").ok()

    found = replayed("run", 11)
    shutil.rmtree(checkpoint("run", 0))

    assert (found["checkpoint"], found["row"]["first"], found["confirmed"]) == (9, 9, True)
    assert re.search("data +train 0 +train 1", onward("replay", "run", "--step", 2).refused())
    assert replayed("run", 2, "task.editions={train: 0, valid: 1}")["confirmed"]


@pytest.mark.slow
def test_weights_that_a_forward_pass_writes_to_come_out_the_same():
    onward("train", f"{LINE}:Shrinking", "dir=run", "steps=12", "log.every=1", "checkpoint.keep=1").ok()
    for step in saved("run")[:-1]:
        shutil.rmtree(checkpoint("run", step))

    assert replayed("run", 11)["confirmed"]


def test_lazy_weights_and_a_broadcast_buffer():
    onward("train", f"{LINE}:Broadcast", "dir=run").ok()

    found = replayed("run", 1)

    assert found["confirmed"]
    assert sum(example["loss"] for example in found["examples"]) / 4 == pytest.approx(found["loss"])


@pytest.mark.slow
def test_a_step_just_before_new_data_needs_only_the_old():
    trained("run", kill_at=("step", 11), checkpoint={"keep": 99}).killed()
    onward("train", "run", "task.editions={train: 1}", "--accept-changes").ok()

    found = replayed("run", 9, "task.editions={train: 0}")

    assert (list(found["losses"]), len(found["examples"]) > 0) == (["9"], True)
    assert found["confirmed"] is True and found["row"]["step"] == 8


@pytest.mark.slow
def test_a_run_that_took_over_a_step_has_its_first_row_from_there():
    trained("first", steps=9).ok()
    trained("run", init={"from": "first", "state": True}).ok()
    onward("fork", "run", "fork").ok()

    for found in (replayed("run", 11), replayed("fork", 11)):
        assert (found["row"]["first"], found["row"]["step"], found["confirmed"]) == (10, 12, True)


@pytest.mark.parametrize(
    "command", [["replay", "run", "--step", 1], ["fork", "run", "new"], ["train", "run"]]
)
def test_a_script_that_trains_when_imported_is_refused_and_changes_nothing(command):
    Path("unguarded.py").write_text(f"{LINE.read_text()}\nonward.train(Line(), dir='run', epochs=2)\n")
    onward("train", f"{LINE}:Line", "dir=run").ok()
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace(str(LINE), os.path.abspath("unguarded.py")))
    before = contents("run")

    assert '`if __name__ == "__main__":`' in onward(*command).refused()
    assert contents("run") == before


def test_a_script_may_go_on_with_its_own_run():
    lines = ["onward.train(Line(), dir='run')", "onward.train('run', epochs=2)"]
    Path("unguarded.py").write_text("\n".join([LINE.read_text(), *lines]))

    call(script, "unguarded.py").ok()

    assert saved("run")[-1] == 10


@pytest.mark.slow
def test_a_run_of_several_processes_replays_in_one():
    together(2, train, "run", workers=1, steps=8).ok()

    assert replayed("run", 6)["confirmed"]


@pytest.mark.slow
def test_a_loss_that_comes_out_otherwise_is_not_confirmed(runs):
    shutil.copytree(runs / "run", "run")
    rows = metrics("run")
    rows[-3]["loss"] = math.nextafter(rows[-3]["loss"], 9)
    Path("run/metrics.jsonl").write_bytes(b"".join(map(to_line, rows)))

    outcome = onward("replay", "run", "--step", 27)

    assert outcome.status == 1
    assert "NOT CONFIRMED" in outcome.out and "A likely cause: the task's code" in outcome.out


def test_what_cannot_be_replayed_is_refused(runs):
    call(toy.train, "own").ok()

    assert "only your script" in onward("replay", "own", "--step", 1).refused()
    assert "as far as step 28" in onward("replay", runs / "run", "--step", 29).refused()
    edited = onward("replay", runs / "run", "--step", 27, "task.editions={train: 1}")
    assert re.search("data +train 0 +train 1", edited.refused())


@pytest.mark.parametrize("command", [["replay", "run", "--step", 1], ["fork", "run", "new"]])
@pytest.mark.parametrize("old", ["name: adamw", f"name: {LINE}:Line"])
def test_code_inside_the_folder_is_not_run(command, old):
    onward("train", f"{LINE}:Line", "dir=run").ok()
    Path("run/code.py").write_text("open('was-run', 'w')")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace(old, "name: run.code:Thing"))

    assert "It was not run" in onward(*command).refused()
    assert os.listdir() == ["run"]


def test_an_example_is_named_through_subsets_or_else_outlined():
    class Named(list):
        def describe(self, index):
            return f"line {index + 2}"

    data = Subset(ConcatDataset([[0, 1], Named([5, 6, 7])]), [4, 1])

    assert internals.describe_example(data, 0, 7) == "line 4"
    assert (
        internals.describe_example(data, 1, ({"image": torch.ones(3, 8)}, torch.tensor(2), "a"))
        == "image: <3 x 8>, 2, 'a'"
    )


def test_the_training_rows_around_a_step_are_found_past_any_others():
    others = [{"step": 5, "split": "valid", "text": "x" * 100}] * 500
    rows = [{"step": 2, "split": "train"}, *others, {"step": 9, "split": "train"}]
    (log := Path("log")).write_bytes(b"".join(map(to_line, rows)))

    assert training_rows_around(log, 1) == training_rows_around(log, 2) == (None, rows[0])
    assert training_rows_around(log, 3) == training_rows_around(log, 9) == (rows[0], rows[-1])
    assert training_rows_around(log, 10) == (rows[-1], None)
