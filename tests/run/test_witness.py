"""A resume computes the steps after its checkpoint again. It refuses what differs, and nothing harmless."""

import os
import signal
from pathlib import Path

import pytest

import onward
import toy
from commands import status
from processes import call, script, together
from runs import assert_same_run, contents, events, manifest, metrics, saved, starts
from trainer import toy as task

SCRIPT = """
import itertools, os, time, torch, onward, internals, processes

class Rows:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.randn(4) + index / 10, "/data/a"

onward.seed(0)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scales = itertools.repeat(1.0)
accepts = "ACCEPT" in os.environ
with onward.Run("run", model=model, optimizer=optimizer, save_every=4, accept_changes=accepts) as run:
    for rows, _ in run.batches(Rows(), 4, steps=16, workers=0):
        if str(run.step) == os.environ.get("KILL_AT"):
            internals.settle(run)
            processes.die()
        loss = (model(rows[:, 1:]) - rows[:, :1]).square().mean() * next(scales)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss, seconds=0.0)
"""


def start(*edits, **environment):
    text = SCRIPT
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    Path("train.py").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, str(value))
        return call(script, "train.py")


def protected():
    kept = ("checkpoints", "metrics.jsonl", "witness.json", "tensorboard")
    return {path: data for path, data in contents("run").items() if path.parts[1] in kept}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ((".square()", ".abs()"), ["`model`", "the logged loss", "train.py has been edited"]),
        (("index / 10", "index / 9"), ["its batch is not as before", "The data has changed"]),
    ],
    ids=["loss", "data"],
)
def test_a_harmful_edit_is_refused_with_nothing_lost_until_it_is_accepted(edit, words):
    start(KILL_AT=7).killed()
    before = protected()

    message = start(edit).refused()

    assert [word for word in words if word not in message] == []
    assert "step 5 was computed again" in message
    assert protected() == before
    assert status("run")["verified"] is False

    assert "which has been accepted" in start(edit, ACCEPT=1, KILL_AT=11).killed().err
    assert "cannot resume" in start().refused()  # the next edit is not accepted with it
    assert "verified" in start(edit).ok().err
    assert len(manifest("run")["inexact"]) == 1


@pytest.mark.slow
def test_harmless_edits_go_through_and_the_run_equals_its_twin():
    start().ok()
    os.rename("run", "twin")
    start(KILL_AT=7).killed()
    edits = [
        ("onward.seed(0)", "# a comment\nonward.seed(0)"),
        ("        optimizer.step()", "        optimizer.step()\n        print(loss)"),
        ("seconds=0.0", "seconds=time.perf_counter(), size=rows.abs().mean()"),
        ("workers=0", "workers=2"),
        ("/data/a", "/moved/a"),
    ]

    said = start(*edits).ok().err

    assert "verified. Computed again, steps 5 to 7 came out as before" in said
    assert said.count("the logged seconds") == 1
    assert status("run")["verified"] is True
    assert status("run")["digest"] == status("twin")["digest"]
    assert [row["loss"] for row in metrics("run")] == [row["loss"] for row in metrics("twin")]


@pytest.mark.slow
def test_missed_state_is_named_with_its_line_and_accepted_once_for_all():
    edit = ("itertools.repeat(1.0)", "(1 + n / 10 for n in itertools.count())")
    line = SCRIPT.splitlines().index("scales = itertools.repeat(1.0)") + 1

    assert f"Not saved: `scales` (train.py:{line})" in start(edit, KILL_AT=7).killed().err
    assert f"`scales` (train.py:{line}) is an iterator" in start(edit).refused()
    start(edit, ACCEPT=1, KILL_AT=11).killed()

    start(edit).ok()
    assert status("run")["finished"]
    assert status("run")["not_saved"] == ["scales"]


@pytest.mark.slow
def test_on_another_processor_only_a_batch_far_beyond_rounding_is_refused():
    other = (
        "onward.seed(0)",
        "onward.seed(0)\nimport pytest\ninternals.pretend_processor(pytest.MonkeyPatch(), 'Z')",
    )
    start(KILL_AT=7).killed()

    assert "its batch is not as before" in start(other, ("index / 10", "-index / 10")).refused()
    said = start(other, ("index / 10", "index / 10.0001")).ok().err

    assert "no longer bit-exact: processor changed" in said


def stopped_by(number, folder, **options):
    steps = []

    def in_step(run, _):
        run.ignore("steps")
        steps.append(run.step + 1)
        if run.step + 1 == 4:
            os.kill(os.getpid(), number)
        if run.step + 1 == 5:
            run.keep("too-late")

    with pytest.raises(SystemExit):
        toy.train(folder, in_step=in_step, **options)
    return steps


@pytest.mark.parametrize(
    ("number", "last", "words"),
    [(signal.SIGTERM, 5, "again, step 5 came out"), (signal.SIGINT, 4, "the batch of step 5 came out")],
    ids=["SIGTERM", "Ctrl-C"],
)
def test_a_clean_stop_leaves_a_witness_of_which_nothing_is_logged_or_kept(number, last, words, capsys):
    toy.train("twin")

    assert stopped_by(number, "run")[-1] == last
    assert (saved("run")[-1], metrics("run")[-1]["step"], manifest("run")["kept"]) == (4, 4, {})
    toy.train("run")

    assert words in capsys.readouterr().err
    assert_same_run("run", "twin")


def test_a_stop_before_the_first_step_is_not_delayed_and_keeps_the_witness(capsys):
    stopped_by(signal.SIGTERM, "run")

    class StopAtOnce(onward.Callback):
        def on_start(self, run):
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit):
        toy.train("run", in_step=lambda *_: pytest.fail("a step was taken"), stop=StopAtOnce())
    toy.train("run")

    assert "step 5 came out as before" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", "{", '{"by_checkpoint": 3}'])
def test_without_a_sound_witness_the_run_goes_on_and_says_so(text, capsys):
    stopped_by(signal.SIGTERM, "run")
    Path("run/witness.json").write_text(text)

    toy.train("run")

    assert "this once the resume is unverified" in capsys.readouterr().err
    assert status("run")["verified"] is None


def test_an_edit_shows_also_while_gradients_only_accumulate():
    def train(scale, stop_at=None):
        objects = toy.parts()
        with onward.Run("run", **objects) as run:
            for rows in run.batches(toy.rows(), 4, steps=20):
                (objects["model"](rows).mean() * scale).backward()
                if run.step == stop_at:
                    os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit):
        train(1, stop_at=2)
    with pytest.raises(onward.OnwardError, match="the gradients"):
        train(2)


@pytest.mark.slow
def test_the_trainer_is_verified_on_another_number_of_processes_and_refuses_an_edited_task():
    def edited():
        original = task.Toy.loss
        task.Toy.loss = lambda self, model, batch: original(self, model, batch).terms["loss"]
        task.train("run", slices=2)

    together(2, task.train, "run", ("step", 6), slices=2).killed()
    before = protected()

    assert together(2, edited).statuses == [2, 2]
    assert protected() == before
    assert "steps 4 to 5 came out as before" in task.trained("run", slices=2).ok().err
    assert starts("run") == [0, 3, 3]
    assert [event["verified"] for event in events("run", "verify")] == [False, True]
