"""Whole runs that start from other runs: which weights they take, and that kills change nothing."""

import os
import shutil

import pytest

import onward
from commands import cli
from onward import OnwardError
from processes import together
from runs import assert_same_run, manifest, metrics, saved, starts, tensors
from trainer.toy import Toy, train, trained

KEEP_ALL = {"every": 3, "keep": 99}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Its best checkpoint is step 7, and its last step 12."""
    folder = tmp_path_factory.mktemp("pretrained") / "run"
    onward.train(Toy(peak=7), dir=folder, steps=12, seed=5, checkpoint=KEEP_ALL)
    return folder


def stored(folder, step, owner="model"):
    return {name: entry for (of, name), entry in tensors(folder, step).items() if of == owner}


@pytest.mark.parametrize(("which", "step"), [(None, 7), ("best", 7), ("last", 12), (9, 9)])
def test_a_run_gives_the_checkpoint_that_is_asked_for(pretrained, which, step, capsys):
    onward.train(Toy(), dir="a", steps=0, init={"from": pretrained, "checkpoint": which})
    assert stored("a", 0) == stored(pretrained, step)
    assert f"Starting from {pretrained}, step {step}." in "".join(capsys.readouterr())


def test_an_export_gives_its_weights(pretrained, capsys):
    cli("export", pretrained, "--out", "export", "--checkpoint=last")
    onward.train(Toy(), dir="a", steps=0, init="export")
    assert stored("a", 0) == stored(pretrained, 12)
    assert "model.safetensors, step 12." in "".join(capsys.readouterr())


def test_a_checkpoint_s_own_folder_is_refused_with_the_right_settings(pretrained):
    with pytest.raises(OnwardError, match=r"init\.checkpoint=step-00000009"):
        onward.train(Toy(), dir="a", init=pretrained / "checkpoints" / "step-00000009")


def test_the_loaded_model_is_validated_before_the_first_step(pretrained):
    onward.train(Toy(), dir="a", steps=1, seed=5, init=pretrained)
    first, (there,) = metrics("a")[0], [row for row in metrics(pretrained, "valid") if row["step"] == 7]
    assert (first["step"], first["split"], first["loss"]) == (0, "valid", there["loss"])


def test_the_moving_average_is_taken_except_with_state():
    onward.train(Toy(), dir="a", steps=4, ema=0.9)
    onward.train(Toy(), dir="b", steps=0, init="a")
    onward.train(Toy(), dir="c", steps=4, init={"from": "a", "state": True})
    average = {name.removeprefix("weights."): entry for name, entry in stored("a", 4, "ema").items()}
    assert stored("b", 0) == stored("a", 4) | average != stored("a", 4)
    assert stored("c", 4) == stored("a", 4)


def test_with_state_a_run_goes_on_as_its_source_did(pretrained):
    init = {"from": pretrained, "checkpoint": 9, "state": True}
    onward.train(Toy(), dir="a", steps=12, seed=5, init=init)
    assert saved("a")[0] == 9
    for owner in ("model", "optimizer"):
        assert stored("a", 12, owner) == stored(pretrained, 12, owner)


@pytest.mark.slow
@pytest.mark.parametrize("step", [12, 13], ids=["on the schedule", "off it"])
def test_with_state_the_plateau_the_average_and_the_loss_scale_go_on_too(step):
    schedule = {"name": "plateau", "patience": 1, "factor": 0.5}
    settings = {
        "schedule": schedule,
        "ema": 0.9,
        "precision": "fp16",
        "eval.every": 2,
        "log.every": 1,
        "seed": 0,
    }
    for folder, steps in [("whole", 22), ("a", step)]:
        onward.train(Toy(peak=2), dir=folder, steps=steps, **settings)

    onward.train(Toy(peak=2), dir="b", steps=22, init={"from": "a", "state": True}, **settings)

    rows = metrics("whole", "train")
    assert metrics("b", "train") == rows[step:] and rows[-1]["lr"] < rows[step]["lr"] < 0.02
    for owner in ("model", "optimizer", "ema", "scaler"):
        assert manifest("b")["objects"][owner]["digest"] == manifest("whole")["objects"][owner]["digest"]


@pytest.mark.parametrize(("init", "editions"), [({"skip": "3"}, {}), ({}, {"valid": 1})])
def test_with_a_fresh_head_or_other_data_the_drops_stay_and_the_record_goes(init, editions):
    settings = {"schedule": {"name": "plateau", "patience": 0}, "ema": 0.9, "eval.every": 2, "log.every": 1}
    onward.train(Toy(peak=4), dir="a", steps=6, **settings)

    # Its scores rise, but stay far below the source's.
    task = Toy(peak=99, editions=editions)
    onward.train(task, dir="b", steps=10, init={"from": "a", "state": True} | init, **settings)

    assert [row["lr"] for row in metrics("b", "train")] == [0.02 * 0.1] * 4
    assert manifest("b")["objects"]["ema"]["state"]["updates"] == (4 if init else 10)


def test_what_a_source_left_out_must_be_in_the_model_already():
    onward.train(Toy(frozen=True), dir="a", steps=2, checkpoint={"leave_out_frozen": True})
    onward.train(Toy(), dir="b", steps=0, init="a")
    with pytest.raises(OnwardError, match=r"leaves out its frozen tensors \(0\.\*\)"):
        onward.train(Toy(), dir="c", seed=1, init="a")
    assert not os.path.exists("c")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["plain", "source deleted", "state", "frozen left out"])
def test_two_kills_change_nothing(pretrained, case):
    shutil.copytree(pretrained, "source")
    init = {"from": "source", "skip": "3.*", "checkpoint": 3, "state": case == "state"}
    settings = {"steps": 14, "init": init}
    if case == "frozen left out":
        settings |= {"freeze": "0.*", "checkpoint": {"leave_out_frozen": True}}
    trained("a", **settings).ok()

    killed = trained("b", kill_at=("step", 5), **settings).killed()
    if case in ("source deleted", "state"):
        shutil.rmtree("source")
    trained("b", kill_at=("step", 11), **settings).killed()
    resumed = trained("b", **settings).ok()

    assert starts("b")[1:] == [3, 9]
    assert "Starting from" in killed.out + killed.err
    assert "Starting from" not in resumed.out + resumed.err
    assert_same_run("a", "b")


def on_two(folder, **settings):
    return together(2, lambda: train(folder, **settings)["step"]).ok()


@pytest.mark.slow
def test_two_processes_start_as_one_does(pretrained):
    settings = {"steps": 14, "slices": 2, "init": {"from": pretrained, "state": True}}
    trained("a", **settings).ok()
    outcomes = on_two("b", **settings)
    assert "".join(each.out + each.err for each in outcomes).count("Starting from") == 1
    assert_same_run("a", "b")


@pytest.mark.slow
def test_sharded_parameters_get_their_own_rows_of_the_moments_and_the_average():
    onward.train(Toy(), dir="source", steps=12, ema=0.9)
    init = {"from": "source", "state": True}
    on_two("a", steps=14, parallel="fsdp", checkpoint=KEEP_ALL, init=init, ema=0.9)
    assert saved("a") == [12, 14]
    for owner in ("model", "optimizer", "ema"):  # the head has three rows, which two processes share unevenly
        assert stored("a", 12, owner) == stored("source", 12, owner)
    assert stored("a", 14) != stored("a", 12)
