import shutil
from pathlib import Path

import pytest

from commands import cli
from onward import OnwardError, train
from processes import onward
from runs import checkpoint
from trainer.toy import Toy, flip_a_bit


@pytest.fixture(autouse=True)
def a(alone):
    train(Toy(), dir="a", steps=8)


@pytest.mark.slow
def test_equal_runs_exit_0_however_they_were_saved():
    train(Toy(), dir="b", steps=8, checkpoint={"every": 1})

    assert "The runs are the same at step 8" in cli("diff", "a", "b")


@pytest.mark.slow
def test_the_setting_the_first_line_and_the_tensors_are_named():
    train(Toy(), dir="b", steps=8, optimizer={"lr": 0.01})
    outcome = onward("diff", "a", "b")

    assert outcome.status == 1
    assert "optimizer.lr 0.02 0.01" in " ".join(outcome.out.split())
    assert 'metrics.jsonl first differs at line 2:\n  a: {"step": 4' in outcome.out
    assert "`model` differs at step 8:\n  model.0.weight\n" in outcome.out


def test_a_difference_in_the_log_alone_counts():
    shutil.copytree("a", "b")
    log = Path("b/metrics.jsonl")
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))

    (finding,) = cli("diff", "a", "b", exits=1).split("\n\n")
    assert "b: (the log has ended)" in finding


def test_runs_at_different_steps_differ():
    train(Toy(), dir="b", steps=7)

    assert "different steps, 8 and 7" in cli("diff", "a", "b", exits=1)


def test_a_damaged_copy_is_not_called_the_same():
    shutil.copytree("a", "b")
    flip_a_bit(checkpoint("b", 8) / "model.safetensors")

    with pytest.raises(OnwardError, match="does not match its checksum"):
        cli("diff", "a", "b")


def test_a_missing_run_exits_2():
    assert "b is not a run folder" in onward("diff", "a", "b").refused()
