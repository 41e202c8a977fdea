import io
import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import toy
from commands import cli, status
from onward.tools.log_search import rows_at
from onward.tools.pace import seconds_a_step
from processes import Process, call, command, onward, script
from runs import assert_same_run, checkpoint, contents, events, metrics, saved, to_line
from trainer.toy import trained


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    parent = tmp_path_factory.mktemp("runs")
    trained(parent / "done").ok()
    trained(parent / "killed", kill_at=("step", 11)).killed()
    trained(parent / "stopped", stop_at=("step", 11))
    (parent / "young").mkdir()
    shutil.copy(parent / "done" / "run.json", parent / "young")
    (parent / "notes").mkdir()
    return parent


@pytest.mark.slow
def test_json_is_all_that_is_printed_and_nothing_is_written(runs):
    before = contents(runs)
    found = json.loads(onward("status", runs / "done", "--json").ok().out)

    assert (found["step"], found["finished"], found["kept"]) == (28, True, {"best": 14})
    assert found["checkpoints"] == saved(runs / "done") == [14, 24, 27, 28]
    assert found["metrics"]["test"]["checkpoint"] == 14
    assert found["digest"] != status(runs / "killed")["digest"]
    assert found["best"] == {"step": 14, **found["checkpoint_metrics"]["14"]}
    assert found["bytes"] == sum(map(len, contents(runs / "done").values()))
    assert contents(runs) == before


@pytest.mark.slow
def test_the_text_names_the_best_checkpoint(runs):
    assert "checkpoints   14 (best), 24, 27, 28\n" in cli("status", runs / "done")


def test_a_parent_folder_gives_a_table(runs):
    rows = [re.split("   +", line) for line in onward("status", runs).ok().out.splitlines()[1:]]

    assert [(Path(row[0]).name, row[1], row[2]) for row in rows] == [
        ("done", "28 of 28 (100%)", "finished"),
        ("killed", "9 of 28 (32%)", "stopped: killed"),
        ("stopped", "11 of 28 (39%)", "stopped: SIGTERM"),
        ("young", "0 of 28 (0%)", "stopped: left before its end"),
    ]
    assert [run["finished"] for run in status(runs)] == [True, False, False, False]


def test_the_step_is_that_of_the_newest_whole_checkpoint(runs):
    shutil.copytree(runs / "done", "run")
    (checkpoint("run", 28) / "model.safetensors").write_bytes(b"")

    found = status("run")
    assert (found["step"], found["finished"], found["damaged"]) == (27, False, [28])


def test_a_run_that_trains_for_longer_is_no_longer_finished(runs):
    shutil.copytree(runs / "done", "run")
    trained("run", kill_at=("step", 34), epochs=5, checkpoint={"every": "1h"}).killed()

    found = status("run")
    assert (found["step"], found["finished"], found["state"]) == (28, False, "stopped")


def test_a_folder_without_runs_is_refused(runs):
    outcome = onward("status", runs / "notes", "--json")

    assert "is not a run folder" in outcome.refused()
    assert outcome.out == ""


def test_each_checkpoint_comes_with_its_own_scores(runs):
    found = status(runs / "done")
    scores, (test,) = found["checkpoint_metrics"], metrics(runs / "done", "test")

    assert {step: list(splits) for step, splits in scores.items()} == {
        "14": ["valid", "test"],
        "24": [],
        "27": [],
        "28": ["valid"],
    }
    assert scores["14"]["test"] == {"loss": test["loss"], "closeness": 0}
    assert re.search(r"\n  28 valid +loss [0-9.]+  closeness -14\n", cli("status", runs / "done"))


@pytest.mark.slow
def test_a_steps_rows_are_found_without_reading_the_log():
    class Counted(io.BytesIO):
        lines = 0

        def __next__(self):
            self.lines += 1
            return super().__next__()

    rows = [{"step": step, "split": split} for step in range(0, 20_000, 2) for split in ("train", "valid")]
    log = Counted(b"".join(map(to_line, rows[:9])) + b"torn\n" + b"".join(map(to_line, rows[9:])) + b'{"st')

    for step in (0, 8, 9, 12_346, 19_998, 20_000):
        near = sum(len(to_line(row)) for row in rows if row["step"] <= step)
        assert rows_at(log, step, near) == [row for row in rows if row["step"] == step]
    assert 0 < log.lines < 1000
    for near in (0, 10**9):  # the log was edited
        assert rows_at(log, 12_346, near) == rows[12_346:12_348]
    assert rows_at(io.BytesIO(), 0, 50) == []


@pytest.mark.slow
def test_the_command_that_it_gives_resumes_the_run(runs):
    shutil.copytree(runs / "killed", "my run")
    Path("train.py").write_text(
        "import sys, toy\ntoy.train(sys.argv[1], kill_at=8 * ('onward.cli' in sys.modules))"
    )
    call(script, "train.py", "own; run").killed()
    call(toy.train, "twin").ok()

    assert re.search(r"\nresume +onward train 'my run'$", cli("status", "my run"))
    found = status("own; run")
    assert (found["reached"], found["last_step"]) == (6, 12)
    path = f"{Path(toy.__file__).parent}:$PYTHONPATH"
    subprocess.run(f"export PYTHONPATH={path}; {found['resume']}", shell=True, check=True, cwd="/")
    assert_same_run("own; run", "twin")


@pytest.mark.slow
def test_a_live_run_is_followed_to_its_end(monkeypatch):
    def wait_in_step_5(run, _objects):
        while run.step == 4 and not Path("go").exists():
            time.sleep(0.01)

    monkeypatch.setenv("ONWARD_LEASE_SECONDS", "0.3")
    training = Process(toy.train, "run", in_step=wait_in_step_5)
    training.wait_until(lambda: saved("run") == [0, 3] and status("run")["reached"] == 4)
    watcher = Process(command, "status", "run", "--watch", "--json")
    watcher.wait_until(lambda: watcher.out)
    Path("go").touch()

    first, *_, last = map(json.loads, watcher.wait().ok().out.splitlines())
    assert (first["state"], first["step"], first["reached"], first["last_step"]) == ("live", 3, 4, 12)
    assert first["seconds_left"] > 0
    assert (last["state"], last["reached"]) == ("finished", 12)


@pytest.mark.parametrize(("age", "state"), [(5, "live"), (40, "stopped")])
def test_a_run_on_another_host_is_live_while_it_renews_its_lease(runs, age, state):
    shutil.copytree(runs / "killed", "run")
    lease = json.loads(Path("run/.lease").read_text()) | {"host": "elsewhere", "renewed": time.time() - age}
    Path("run/.lease").write_text(json.dumps(lease))

    assert status("run")["state"] == state


def test_a_later_process_with_the_same_number_is_not_taken_for_the_run(runs):
    shutil.copytree(runs / "killed", "run")
    Path("run/.lease").write_text(json.dumps(json.loads(Path("run/.lease").read_text()) | {"pid": 1}))

    assert status("run")["reason"] == "killed"


def event(kind, second, step, **details):
    return {"event": kind, "time": f"1970-01-01T00:00:{second:02}+00:00", "step": step, **details}


@pytest.mark.parametrize(
    ("before", "step", "lease"),
    [
        ([], 100, None),
        ([], 10, {"renewed": 20.0, "step": 100}),
        ([event("fail", 20, 100)], 10, None),
        ([event("timing", 20, 100, seconds={"training": 20})], 100, None),
    ],
)
def test_a_slow_writer_does_not_change_the_pace(before, step, lease):
    late = event("save", 50, step, write_seconds=50 - step * 0.2)

    assert seconds_a_step([event("start", 0, 0), *before, late], lease) == 0.2


def test_the_pace_follows_from_the_events():
    events = [
        event("start", 0, 0),
        event("save", 10, 100, stall_seconds=1),
        event("start", 30, 100, reached=130),
        event("timing", 50, 200, seconds={"training": 15, "validating": 3, "saving": 2}),
        event("start", 55, 200),
    ]

    assert seconds_a_step(events) == 0.2


def test_a_length_in_epochs_gives_the_last_step(runs):
    shutil.copytree(runs / "killed", "run")  # two steps into the second epoch of seven
    facts = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(facts | {"length": {"steps": None, "epochs": 5}}))

    assert status("run")["last_step"] == 35


@pytest.mark.slow
def test_a_resume_notes_how_far_the_killed_start_had_got(runs):
    trained("run", kill_at=("step", 9), log={"every": 1}).killed()
    trained("run", log={"every": 1}).ok()

    assert [(each["step"], each.get("reached")) for each in events("run", "start")] == [(0, None), (7, 8)]
