"""What may change when a run resumes, what is refused, and what an accepted change does."""

import math
import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
import yaml

import onward
from onward import OnwardError
from processes import onward as cli
from runs import assert_same_run, contents, events, manifest, metrics, saved, starts, tensors
from trainer.toy import SIZES, Toy, trained

FILE_TASK = """
from dataclasses import dataclass
from pathlib import Path

import torch

import onward


class Numbers(list):
    fingerprint = property(lambda self: str(sum(self).item()))


@dataclass
class Mean(onward.Task):
    file: Path

    def model(self):
        return torch.nn.Linear(1, 1)

    def data(self, split):
        if split == "train":
            return Numbers(torch.tensor([float(word)]) for word in Path(self.file).read_text().split())

    def loss(self, model, batch):
        return (model(batch) - batch).square().mean()
"""


@pytest.fixture(scope="module")
def killed_at_11(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    trained(folder, kill_at=("step", 11)).killed()
    return folder


@pytest.fixture
def run(killed_at_11):
    """Its newest checkpoint is of step 9, in the second epoch."""
    return shutil.copytree(killed_at_11, "run", ignore=shutil.ignore_patterns(".lease"))


def logged(name, after=0):
    return [row[name] for row in metrics("run", "train") if row["step"] > after]


@pytest.mark.parametrize(
    ("task", "settings", "row"),
    [
        (Toy(), {"optimizer": {"lr": 0.002}}, "optimizer.lr 0.02 0.002"),
        (Toy(), {"optimizer": {"clip": None}}, "optimizer.clip 1.0 null"),
        (Toy(), {"batch_size": 4}, "batch_size 8 4"),
        (Toy(), {"seed": 1}, "seed 0 1"),
        (Toy(), {"slices": 2}, "slices 1 2"),
        (Toy(), {"precision": "bf16"}, "precision fp32 bf16"),
        (Toy(), {"eval": {"every": 5}}, "eval.every 1epoch 5"),
        (Toy(), {"schedule": {"name": "linear"}}, "schedule.name constant linear"),
        (Toy(peak=3), {}, "task.peak 14 3"),
        (Toy(editions={"train": 1}), {}, "data train 0 train 1"),
        (Toy(editions={"valid": 1}), {}, "validation data valid 0 valid 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_change_is_refused_with_a_table_and_nothing_is_written(run, task, settings, row):
    before = contents(run)
    with pytest.raises(OnwardError, match="--accept-changes") as refusal:
        onward.train(task, dir=run, **settings)

    assert f"setting was now {row} Nothing was written" in " ".join(str(refusal.value).split())
    assert contents(run) == before


def test_another_spelling_of_a_setting_is_no_change(run):
    settings = {
        "eval.every": "1 Epochs",
        "optimizer.name": "AdamW",
        "optimizer.lr": "2e-2",
        "batch_size": 8.0,
    }
    onward.train(Toy(editions={"test": 1}), dir=run, steps=10, **settings)

    assert events(run, "change") == []


@pytest.mark.slow
def test_an_accepted_rate_stays_in_force_and_is_recorded(run):
    changed = {"optimizer": {"lr": 0.002, "weight_decay": 0.5}}
    shutil.copytree(run, "undisturbed")
    onward.train(Toy(), dir="undisturbed", accept_changes=True, **changed)
    trained(run, kill_at=("step", 10), accept_changes=True, **changed).killed()
    onward.train(Toy(), dir=run, **changed)

    assert starts(run) == [0, 9, 9]
    assert_same_run(run, "undisturbed")
    assert logged("lr", after=9) == [0.002] * 5
    (group,) = manifest(run)["objects"]["optimizer"]["state"]["groups"]
    assert (group["lr"], group["weight_decay"]) == (0.002, 0.5)
    (change,) = events(run, "change")
    assert (change["step"], change["changes"]["optimizer.lr"]) == (9, {"was": 0.02, "now": 0.002})
    assert yaml.safe_load(Path(run, "config.yaml").read_text())["optimizer"]["lr"] == 0.002
    with pytest.raises(OnwardError, match=r"optimizer.lr +0.002 +0.02"):
        onward.train(Toy(), dir=run)


@pytest.mark.slow
def test_a_new_batch_size_goes_on_from_the_same_place_in_the_data():
    settings = {"log": {"every": 1}, "epochs": 2}
    onward.train(Toy(), dir="undisturbed", **settings)
    onward.train(Toy(), dir="run", steps=9, **settings)
    result = onward.train(Toy(), dir="run", batch_size=5, accept_changes=True, **settings)

    expected = [index for row in metrics("undisturbed", "train") for index in row["ids"]]
    assert [index for ids in logged("ids") for index in ids] == expected
    assert result.step == 9 + math.ceil((SIZES["train"] - 2 * 8) / 5) == metrics("run", "valid")[-1]["step"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("editions", "settings", "best"),
    [({"valid": 1}, {}, 9), ({}, {"eval": {"mode": "min"}}, 14), ({"valid": None}, {}, 14)],
    ids=["other data", "other mode", "no data"],
)
def test_the_best_score_is_forgotten_when_the_yardstick_changes(editions, settings, best):
    onward.train(Toy(peak=7), dir="run", steps=9)
    onward.train(Toy(peak=7, editions=editions), dir="run", steps=14, accept_changes=True, **settings)

    assert manifest("run")["kept"] == ({} if editions == {"valid": None} else {"best": best})
    assert metrics("run", "test")[-1]["checkpoint"] == best


def test_a_changed_shape_names_the_tensors(run):
    before = contents(run)
    with pytest.raises(OnwardError, match=re.escape("0.weight: was float32[8, 4], now float32[6, 4]")):
        onward.train(Toy(width=6), dir=run, accept_changes=True)

    assert contents(run) == before


@pytest.mark.slow
def test_a_finished_run_trains_longer_without_a_flag():
    onward.train(Toy(), dir="at once", steps=21, log={"every": 7})
    onward.train(Toy(), dir="run", epochs=1, log={"every": 7})
    onward.train(Toy(), dir="run", steps=21, log={"every": 7})

    assert starts("run") == [0, 7]
    assert_same_run("run", "at once")


@pytest.mark.parametrize("schedule", [{"name": "linear"}, {"warmup": 0.5}], ids=str)
def test_a_schedule_that_depends_on_the_length_fixes_the_length(schedule):
    onward.train(Toy(), dir="run", steps=2, schedule=schedule)
    with pytest.raises(OnwardError, match=r"steps +2 +4"):
        onward.train(Toy(), dir="run", steps=4, schedule=schedule)


@pytest.mark.slow
def test_data_and_run_folders_may_move(monkeypatch):
    Path("mean.py").write_text(FILE_TASK)
    Path("a.txt").write_text("1 2 3 4 5")
    given = ["train", "mean.py:Mean", "task.file=a.txt", "batch_size=2", "log.every=1"]
    cli(*given, "dir=whole", "steps=9").ok()
    cli(*given, "dir=run", "steps=3").ok()
    Path("elsewhere").mkdir()
    Path("run").rename("elsewhere/moved")
    monkeypatch.chdir("elsewhere")

    cli("train", "moved", "steps=6").ok()
    Path("../a.txt").rename("b.txt")
    cli("train", "moved", "steps=9", "task.file=b.txt").ok()
    assert starts("moved") == [0, 3, 6]
    assert_same_run("moved", "../whole")
    assert not Path("../run").exists()

    Path("b.txt").write_text("1 2 3 4 6")
    assert re.search(r"data +15.0 +16.0", cli("train", "moved", "steps=12").refused())
    cli("train", "moved", "steps=12", "--accept-changes").ok()
    assert saved("moved")[-1] == 12


def test_paths_given_as_text_in_python_are_stored_resolved(monkeypatch):
    Path("mean_task.py").write_text(FILE_TASK)
    Path("a.txt").write_text("1 2")
    monkeypatch.syspath_prepend(".")
    onward.train(import_module("mean_task").Mean("a.txt"), dir=Path("run"), steps=1, threads=1)

    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["task"]["file"], config["dir"]) == (
        str(Path("a.txt").absolute()),
        str(Path("run").absolute()),
    )


@pytest.mark.slow
def test_frozen_weights_can_be_left_out():
    settings = {"task": Toy(frozen=True), "checkpoint": {"every": 3, "leave_out_frozen": True}}
    whole = onward.train(Toy(frozen=True), dir="whole")
    trained("run", kill_at=("step", 11), **settings).killed()
    resumed = trained("run", **settings).ok().value

    assert starts("run") == [0, 9]
    assert tensors("whole").keys() - tensors("run").keys() == {("model", "0.weight"), ("model", "0.bias")}
    assert tensors("whole") | tensors("run") == tensors("whole")
    assert metrics("run") == metrics("whole")
    assert torch.equal(resumed["model"][0].weight, whole.model[0].weight)
