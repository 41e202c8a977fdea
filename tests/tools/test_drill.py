"""The command starts new interpreters, which is slow, so most of the diagnoses come from forked starts."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from drilling import why_it_fails_the_drill
from processes import Process, command, onward
from runs import EXAMPLES, contents

SCRIPT = """
import itertools, os, time
import numpy as np, torch, onward

began, pid = time.time(), os.getpid()  # differ at each start, and do no harm
onward.seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
rng = np.random.default_rng(0)
run = onward.Run("runs/mine", threads=1, model=model, optimizer=optimizer)
np.savez("data.npz", rows=torch.randn(40, 2))
with np.load("data.npz") as closed_by_now:
    rows = torch.tensor(closed_by_now["rows"])
average = torch.optim.swa_utils.AveragedModel(model)
seen, loss, counter = 0, None, itertools.count(1)
for inputs in run.batches(rows, batch_size=4, epochs=3):
    seen += 1
    loss = (model(inputs) - rng.normal()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    average.update_parameters(model)
    run.log(loss=loss)
open(f"{run.dir}/notes.txt", "w").close()
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def script_with(mistakes):
    script = SCRIPT
    for right, wrong in mistakes.items():
        assert script.count(right) == 1
        script = script.replace(right, wrong)
    Path("train.py").write_text(script)
    return "train.py"


def diagnosis(mistakes):
    return why_it_fails_the_drill(script_with(mistakes))


def resumed_at(said):
    return [int(step) for step in re.findall(r"went on from step (\d+)", said)]


@pytest.mark.slow
def test_a_sound_script_passes_and_nothing_is_left(scratch):
    outcome = onward("drill", "--kills", 2, "--", sys.executable, script_with({})).ok()

    assert "Exact. After 2 kills" in outcome.out
    assert re.search(r"SIGKILL in step \d+\.\n.*\nKill 2: SIGKILL as step \d+ was saved", outcome.out)
    assert min(resumed_at(outcome.out)) > 0  # though the script's own interval never saves
    assert not Path("runs").exists()
    assert not list(scratch.glob("onward-drill-*"))


@pytest.mark.slow
def test_a_config_is_drilled_without_touching_its_run():
    onward("train", EXAMPLES / "digits-phases.yaml", "dir=mine", "steps=3").ok()
    before = contents("mine")

    outcome = onward("drill", "mine", "steps=60", "--kills", 1).ok()

    assert "each of the 60 steps" in outcome.out
    assert resumed_at(outcome.out)[0] >= 10  # by when a second best is kept
    assert contents("mine") == before


@pytest.mark.slow
def test_state_that_cannot_be_stored_is_named():
    said = diagnosis({"    loss.backward()": "    (loss / next(counter)).backward()"})

    (step,) = resumed_at(said)
    assert f"first difference is at step {step + 1}:" in said
    assert "is deterministic, but" in said
    assert re.search(r"`counter` \(train.py:\d+\) is an iterator", said)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "row"),
    [
        ("run.log(seen=next(counter))", r"the logged `seen` +\d+ +1"),
        ("next(counter) == 1 and run.keep('best')", "kept as best +step 1 "),
    ],
)
def test_a_difference_outside_the_state_is_found(line, row):
    assert re.search(row, diagnosis({"run.log(loss=loss)": line}))


@pytest.mark.slow
def test_an_unseeded_generator_is_told_from_lost_state():
    said = diagnosis({"default_rng(0)": "default_rng()"})

    assert "first difference is at step 1:" in said
    assert "not deterministic: two undisturbed runs differ" in said
    assert "`rng` differs between the two" in said


@pytest.mark.slow
def test_a_folder_that_is_new_at_each_start_is_no_pass_and_the_runs_are_kept(scratch):
    script = "import os, onward; list(onward.Run(f'runs/{os.getpid()}', threads=1).batches(steps=3))"

    outcome = onward("drill", "--kills", 1, "--", sys.executable, "-c", script)

    assert outcome.status == 1
    assert "never resumes" in outcome.out
    assert str(next(scratch.glob("onward-drill-*"))) in outcome.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "no-such-program"], "Cannot run no-such-program"),
        (["--", sys.executable, "-c", "pass"], "took no step"),
        (["--", sys.executable, "-c", "exit('out of memory')"], "out of memory"),
    ],
)
def test_a_command_that_does_not_train_is_refused(words, message):
    assert message in onward("drill", *words).refused()


def test_a_drill_that_is_stopped_ends_its_command(scratch):
    sleeper = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(600)"
    process = Process(command, "drill", "--", sys.executable, "-c", sleeper)
    process.wait_until(lambda: Path("pid").exists() and Path("pid").read_text())

    os.kill(process.pid, signal.SIGTERM)

    assert process.wait().status != 0
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)
    assert not list(scratch.glob("onward-drill-*"))
