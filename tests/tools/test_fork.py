import os
import shutil
from pathlib import Path

import pytest

import toy
from commands import cli, status
from onward import OnwardError
from processes import call, command, die, onward, together
from runs import assert_same_run, checkpoint, contents, events, manifest, metrics, saved, starts, tensors
from trainer.toy import flip_a_bit, train, trained

EVERY_STEP = {"log.every": 1, "checkpoint.keep": 100}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fork") / "source"
    trained(folder, **EVERY_STEP).ok()
    before = contents(folder)
    yield folder
    assert contents(folder) == before


@pytest.mark.slow
def test_an_unchanged_fork_becomes_its_source_again(source):
    # The best checkpoint is older than the fork, and is needed at the end.
    assert (
        "at step 18.\nTrain it with: onward train new"
        in onward("fork", source, "new", "--checkpoint", 18).out
    )
    assert (saved("new"), metrics("new")[-1]["step"]) == ([14, 18], 18)
    assert status("new")["reason"] == "forked, and not trained yet"
    assert "optimizer.lr" in onward("train", "new", "optimizer.lr=1").refused()

    onward("train", "new").ok()

    assert starts("new") == [18]
    assert_same_run("new", source)
    assert Path("new/assets/notes/classes.txt").is_file()


@pytest.mark.slow
def test_a_fork_with_settings_equals_a_run_that_accepted_them_there(source):
    trained("changed", kill_at=("step", 10), **EVERY_STEP).killed()
    onward("train", "changed", "optimizer.lr=0.1", "--accept-changes").ok()

    assert (
        "optimizer.lr   0.02   0.1" in onward("fork", source, "new", "--checkpoint=9", "optimizer.lr=0.1").out
    )
    onward("train", "new").ok()

    assert_same_run("new", "changed")
    assert metrics("new")[-1] != metrics(source)[-1]
    assert "optimizer.lr" in onward("train", "new", "optimizer.lr=1").refused()


@pytest.mark.slow
def test_a_fork_from_before_a_change_has_the_settings_of_its_time(source):
    trained("changed", kill_at=("step", 10), **EVERY_STEP).killed()
    onward("train", "changed", "optimizer.name=sgd", "eval.best={loss: min}", "--accept-changes").ok()

    said = onward("fork", "changed", "new", "--checkpoint", 6).ok().out
    onward("train", "new").ok()

    assert "changed after that step: eval.best, optimizer.name" in said
    assert_same_run("new", source)


@pytest.mark.slow
def test_skipped_steps_learn_nothing_keep_the_later_data_and_survive_kills(source):
    assert "at step 9," in onward("fork", source, "new", "skip_steps=[10-12,20]").ok().out
    shutil.copytree("new", "killed")
    onward("train", "new").ok()
    trained("killed", kill_at=("step", 19), skip_steps=["10-12", 20], **EVERY_STEP).killed()
    onward("train", "killed").ok()

    batches = {row["step"]: row["ids"] for row in metrics(source, "train")}
    skipped = {row["step"]: row["examples"] for row in metrics("new", "skipped")}
    learnt = {row["step"]: row["ids"] for row in metrics("new", "train") if "ids" in row}
    assert (list(skipped), len(learnt), skipped | learnt) == ([10, 11, 12, 20], 24, batches)
    assert tensors("new", 12) == tensors("new", 9)
    assert starts("killed") == [9, 18]
    assert_same_run("killed", "new")


@pytest.mark.slow
def test_steps_are_skipped_alike_on_any_number_of_processes():
    trained("one", slices=2, skip_steps="3,5", steps=8).ok()
    together(2, train, "two", slices=2, skip_steps="3,5", steps=8).ok()

    assert [row["step"] for row in metrics("two", "skipped")] == [3, 5]
    assert_same_run("one", "two")


@pytest.mark.slow
def test_a_best_checkpoint_that_the_source_has_cleared_is_not_missed():
    settings = {"checkpoint.milestones": [9], "checkpoint.keep": 1}
    trained("run", **settings).ok()
    assert (manifest("run", 9)["kept"]["best"], saved("run")) == (7, [9, 14, 28])

    onward("fork", "run", "same", "--checkpoint", "milestone-9").ok()
    onward("fork", "run", "worse", "--checkpoint", 9, "task.peak=0").ok()
    cli("check", "same")
    onward("train", "same").ok()
    onward("train", "worse").ok()

    assert_same_run("same", "run")
    assert manifest("worse")["kept"]["best"] == 14


@pytest.mark.slow
def test_a_step_before_every_checkpoint_is_skipped_by_starting_over():
    trained("run").ok()
    trained("twin", skip_steps=2).ok()

    assert "at step 0," in onward("fork", "run", "new", "skip_steps=2").ok().out
    onward("train", "new").ok()

    assert_same_run("new", "twin")


@pytest.mark.slow
def test_a_finished_run_forks_into_a_longer_one(source):
    trained("twin", epochs=5, **EVERY_STEP).ok()
    onward("fork", source, "new", "epochs=5").ok()
    assert status("new")["state"] == "stopped"

    onward("train", "new").ok()

    assert_same_run("new", "twin")


def test_only_the_first_start_of_a_fork_accepts_changes(source):
    onward("fork", source, "new", "--checkpoint", 9, "epochs=5").ok()
    trained("new", kill_at=("step", 11), epochs=5, **EVERY_STEP).killed()

    assert saved("new")[-1] == 9
    assert "optimizer.lr" in onward("train", "new", "optimizer.lr=1").refused()


@pytest.mark.slow
def test_a_fork_of_a_fork_keeps_its_changes_and_its_skips(source):
    trained("twin", skip_steps=[20, 11], **EVERY_STEP).ok()
    onward("fork", source, "first", "skip_steps=20").ok()
    onward("fork", "first", "untrained").ok()
    onward("train", "untrained").ok()

    onward("fork", "untrained", "new", "skip_steps=11").ok()
    onward("train", "new").ok()

    assert [row["step"] for row in metrics("new", "skipped")] == [11, 20]
    assert_same_run("new", "twin")


@pytest.mark.slow
def test_a_fork_from_before_a_skip_was_set_keeps_it_unless_told(source):
    trained("run", kill_at=("step", 10), **EVERY_STEP).killed()
    onward("train", "run", "skip_steps=11", "--accept-changes").ok()

    for new, overrides, twin in (("same", [], "run"), ("whole", ["skip_steps=[]"], source)):
        onward("fork", "run", new, "--checkpoint", 6, *overrides).ok()
        onward("train", new).ok()

        assert_same_run(new, twin)


@pytest.mark.slow
def test_another_warm_start_counts_at_the_step_that_was_taken_over():
    trained("first", steps=9).ok()
    trained("other", steps=9, seed=1).ok()
    trained("run", init={"from": "first", "state": True}, **EVERY_STEP).ok()
    trained("twin", init={"from": "other", "state": True}, **EVERY_STEP).ok()

    onward("fork", "run", "new", "--checkpoint", 9, "init.from=other").ok()
    onward("train", "new").ok()

    assert_same_run("new", "twin")


@pytest.mark.slow
def test_another_seed_at_step_0_gives_other_first_weights_though_that_checkpoint_is_kept(source):
    trained("twin", seed=1, **EVERY_STEP).ok()

    assert 0 in saved(source)
    assert "first weights anew" in onward("fork", source, "new", "--checkpoint", 0, "seed=1").ok().out
    onward("train", "new").ok()

    assert_same_run("new", "twin")


@pytest.mark.slow
def test_a_length_that_no_longer_counts_is_remembered():
    trained("twin", schedule={"name": "cosine"}, **EVERY_STEP).ok()
    trained("run", kill_at=("step", 10), schedule={"name": "cosine"}, **EVERY_STEP).killed()
    trained("run", accept_changes=True, epochs=6, **EVERY_STEP).ok()

    onward("fork", "run", "new", "--checkpoint", 6).ok()
    onward("train", "new").ok()

    assert_same_run("new", "twin")


def test_a_fork_at_the_old_end_of_a_run_that_was_made_longer_is_not_finished():
    call(toy.train, "run", steps=4, keep=9).ok()
    call(toy.train, "run", steps=8, keep=9).ok()

    onward("fork", "run", "new", "--checkpoint", 4).ok()

    assert status("new")["state"] == "stopped"


def test_a_checkpoint_that_a_live_run_clears_meanwhile_is_chosen_again(source):
    def fork_while_it_goes():
        replace = os.replace

        def clear_once(old, new):
            shutil.rmtree(checkpoint("run", 18), ignore_errors=True)
            replace(old, new)

        os.replace = clear_once
        command("fork", "run", "new", "skip_steps=20")

    shutil.copytree(source, "run")

    assert "at step 15," in call(fork_while_it_goes).ok().out
    cli("check", "new")


@pytest.mark.slow
def test_a_loop_of_ones_own_forks_too():
    call(toy.train, "run").ok()

    assert "accept_changes=True" in onward("fork", "run", "new", "seed=1").refused()
    assert "your script" in onward("fork", "run", "new", "--checkpoint", 6).ok().out
    assert status("new")["resume"] is None  # the source's command would train the source
    call(toy.train, "new").ok()

    assert starts("new") == [6]
    assert_same_run("new", "run")


@pytest.mark.slow
def test_a_fork_that_is_killed_is_not_trained_and_the_same_command_completes_it(source):
    def killed_while_copying():
        replace, doomed = os.replace, (checkpoint("new", 18) / "optimizer.safetensors").absolute()
        os.replace = lambda old, new: die() if Path(new) == doomed else replace(old, new)
        command("fork", source, "new", "--checkpoint", 18)

    call(killed_while_copying).killed()
    assert "cut short" in onward("train", "new").refused()
    assert status("new")["state"] == "failed"

    onward("fork", source, "new", "--checkpoint", 18).ok()
    onward("train", "new").ok()

    assert len(events("new", "fork")) == 1
    assert_same_run("new", source)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--checkpoint", 5], "has no checkpoint '5'"),
        (["optimizer.rl=1"], "Did you mean optimizer.lr?"),
        (["--checkpoint", 9, "skip_steps=9"], "has already learnt from"),
        (["skip_steps=9-3"], "such as 117"),
        (["dir=other"], "Leave dir= out"),
    ],
)
def test_a_mistake_makes_no_folder(source, arguments, message):
    assert message in onward("fork", source, "new", *arguments).refused()
    assert os.listdir() == []


def test_nothing_is_overwritten_and_no_damage_is_copied(source):
    shutil.copytree(source, "run")
    flip_a_bit(checkpoint("run", 9) / "model.safetensors")

    assert "is there already" in onward("fork", "run", source).refused()
    assert "lies inside" in onward("fork", source, source / "inner").refused()
    assert "does not match its checksum" in onward("fork", "run", "new", "--checkpoint", 9).refused()
    assert os.listdir() == ["run"]


def test_a_fork_starts_before_the_first_step_that_its_source_did_not_skip():
    trained("run", steps=10, skip_steps=[2, "4-6"], **EVERY_STEP, **{"checkpoint.every": 1}).ok()

    cli("fork", "run", "more", "skip_steps=[5-9,2]")
    cli("fork", "run", "fewer", "skip_steps=[5]")

    assert (status("more")["step"], status("fewer")["step"]) == (6, 10)
    with pytest.raises(OnwardError, match="from 1 on"):
        cli("fork", "run", "none", "skip_steps=[0]")
