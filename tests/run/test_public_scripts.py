"""Loops in the manner of well-known public scripts, which name only their model and optimizer."""

import os
import signal
import sys
import threading
from pathlib import Path
from types import ModuleType

import pytest

import onward
from internals import settle
from processes import call, die, script
from runs import assert_same_run, contents, events, metrics, starts

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parents[1] / "scripts"
VERIFIED = "verified. Computed again, step"


def disturb(act):
    """Act once in the step that the environment names. No variable counts, since it would be found."""
    log = onward.Run.log

    def log_and_act(run, *args, **values):
        log(run, *args, **values)
        if os.environ.get("DISTURBED_STEP") == str(run.step + 1) and not args:
            del os.environ["DISTURBED_STEP"]
            settle(run)
            for thread in threading.enumerate():
                if thread.name == "onward-witness":
                    thread.join()
            act()

    onward.Run.log = log_and_act


def start(name, folder, *arguments, killed_in=0):
    def disturbed():
        os.environ["DISTURBED_STEP"] = str(killed_in)
        disturb(die)
        script(SCRIPTS / f"{name}.py", folder, *arguments)

    return call(disturbed)


def final_values(outcome):
    lines = [line for line in outcome.out.splitlines() if line.startswith("final:")]
    assert lines, outcome.out
    return lines


def line_of(name, text):
    lines = (SCRIPTS / f"{name}.py").read_text().splitlines()
    return f"{name}.py:{next(number for number, line in enumerate(lines, start=1) if text in line)}"


# An epoch has 8 steps. Each script saves at every fifth step, and after it has kept its best weights.
@pytest.mark.parametrize(
    ("command", "kills", "resumed_from"),
    [
        ("nanogpt", (13, 28), [10, 25]),
        ("word_language_model", (13, 27), [10, 25]),
        ("word_language_model", (10, 24), [8, 20]),
        ("dcgan", (9, 24), [5, 20]),
        ("dcgan both", (13, 32), [10, 30]),
        ("glue", (13, 28), [10, 25]),
        ("dqn", (9, 28), [5, 25]),
        ("imagenet", (18, 33), [16, 30]),
        ("early_stopping", (13, 28), [10, 25]),
        ("trainer_class", (13, 28), [10, 25]),
    ],
    ids=str,
)
def test_a_script_is_exact_after_two_kills_and_says_so(command, kills, resumed_from):
    name, *arguments = command.split()
    twin = start(name, "twin", *arguments).ok()

    first, second = (start(name, "run", *arguments, killed_in=step).killed() for step in kills)
    last = start(name, "run", *arguments).ok()

    assert starts("run") == [0, *resumed_from]
    assert_same_run("run", "twin")
    assert final_values(last) == final_values(twin)
    assert [VERIFIED in each.err for each in (first, second, last)] == [False, True, True], last.err
    assert [each.err for each in (first, second, last) if "Not saved" in each.err] == []


def test_early_stopping_ends_the_run_for_good_and_a_restart_finds_the_best_weights():
    first = start("early_stopping", "run").ok()
    again = start("early_stopping", "run").ok()

    assert [row["bad_epochs"] for row in metrics("run", "valid")] == [0, 0, 1, 2]
    assert final_values(again) == final_values(first)


def test_a_simulator_that_cannot_be_stored_is_named_at_once_then_refused_and_accepted_only_once():
    place = f"`env.physics` ({line_of('dqn', 'env = ')})"

    early = start("dqn", "early", "hidden", killed_in=7).killed()
    assert f"Not saved: {place}" in early.err

    start("dqn", "run", "hidden", killed_in=14).killed()
    before = contents("run/checkpoints"), Path("run/metrics.jsonl").read_bytes()
    refusal = start("dqn", "run", "hidden").refused()
    assert f"The likeliest cause first:\n  {place}" in refusal
    assert (contents("run/checkpoints"), Path("run/metrics.jsonl").read_bytes()) == before

    accepted = start("dqn", "run", "hidden", "accept", killed_in=24).killed()
    later = start("dqn", "run", "hidden", killed_in=34).killed()
    last = start("dqn", "run", "hidden").ok()

    assert starts("run")[-3:] == [10, 20, 30]
    assert final_values(last)[0].startswith("final: 40 ")
    assert [each.err for each in (accepted, later, last) if VERIFIED in each.err] == []
    assert [row["verified"] for row in events("run", "verify")][-3:] == [False] * 3


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def interrupt():
    raise KeyboardInterrupt


def fail():
    raise ZeroDivisionError


def notebook(folder, act, cells):
    """Run cells in one namespace, as a kernel does. Each is its number, and the step to disturb."""
    sources = (SCRIPTS / "notebook.py").read_text().split("# %%\n")[1:]
    sys.argv, sys.modules["__main__"] = ["kernel", folder], ModuleType("__main__")
    disturb(act)
    for count, (number, step) in enumerate(cells):
        os.environ["DISTURBED_STEP"] = str(step)
        try:
            exec(compile(sources[number], f"<cell {count}>", "exec"), vars(sys.modules["__main__"]))
        except (KeyboardInterrupt, SystemExit, ZeroDivisionError) as error:
            sys.last_value, sys.last_traceback = error, error.__traceback__  # which keeps its frames alive
            print("cut short")


@pytest.mark.parametrize("sets_up_again", [False, True], ids=["training cell", "both cells"])
@pytest.mark.parametrize("act", [press_ctrl_c, interrupt, fail])
def test_a_notebook_cell_that_is_run_again_goes_on_exactly(act, sets_up_again):
    set_up = [(0, 0)]
    again = set_up * sets_up_again
    twin = call(notebook, "twin", act, [*set_up, (1, 0)]).ok()

    outcome = call(notebook, "run", act, [*set_up, (1, 13), *again, (1, 28), *again, (1, 0)]).ok()

    assert outcome.out.count("cut short") == 2
    assert starts("run") == ([0, 13, 28] if act is press_ctrl_c else [0, 10, 25])
    assert_same_run("run", "twin")
    assert final_values(outcome) == final_values(twin)
    assert outcome.err.count("verified. Computed again") == 2, outcome.err
