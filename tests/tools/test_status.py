import io
import json
import re
import shutil
from pathlib import Path

import pytest

from onward.record.jsonl import to_line
from onward.tools.log_search import rows_at
from onward.tools.status import format_status, read_status
from processes import onward
from runs import checkpoint, contents, metrics, saved
from training.toy import trained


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


def test_json_is_all_that_is_printed_and_nothing_is_written(runs):
    before = contents(runs)
    status = json.loads(onward("status", runs / "done", "--json").ok().out)

    assert (status["step"], status["finished"], status["kept"]) == (28, True, {"best": 14})
    assert status["checkpoints"] == saved(runs / "done") == [14, 24, 27, 28]
    assert status["metrics"]["test"]["checkpoint"] == 14
    assert status["digest"] != read_status(runs / "killed")["digest"]
    assert contents(runs) == before


def test_the_text_names_the_best_checkpoint(runs):
    assert "checkpoints   14 (best), 24, 27, 28\n" in format_status(read_status(runs / "done"))


def test_a_parent_folder_gives_a_table(runs):
    rows = [line.split() for line in onward("status", runs).ok().out.splitlines()[1:]]

    assert [(Path(row[0]).name, row[1], " ".join(row[2:-1])) for row in rows] == [
        ("done", "28", "finished"),
        ("killed", "9", "running, or killed"),
        ("stopped", "11", "stopped for SIGTERM"),
        ("young", "-", "running, or killed"),
    ]
    assert [run["finished"] for run in read_status(runs)] == [True, False, False, False]


def test_the_step_is_that_of_the_newest_whole_checkpoint(runs):
    shutil.copytree(runs / "done", "run")
    (checkpoint("run", 28) / "model.safetensors").write_bytes(b"")

    status = read_status("run")
    assert (status["step"], status["finished"], status["damaged"]) == (27, False, [28])


def test_a_run_that_trains_for_longer_is_no_longer_finished(runs):
    shutil.copytree(runs / "done", "run")
    trained("run", kill_at=("step", 34), epochs=5, checkpoint={"every": "1h"}).killed()

    status = read_status("run")
    assert (status["step"], status["finished"], status["state"]) == (28, False, "running, or killed")


def test_a_folder_without_runs_is_refused(runs):
    outcome = onward("status", runs / "notes", "--json")

    assert "is not a run folder" in outcome.refused()
    assert outcome.out == ""


def test_each_checkpoint_comes_with_its_own_scores(runs):
    status = read_status(runs / "done")
    scores, (test,) = status["checkpoint_metrics"], metrics(runs / "done", "test")

    assert {step: list(splits) for step, splits in scores.items()} == {
        "14": ["valid", "test"],
        "24": [],
        "27": [],
        "28": ["valid"],
    }
    assert scores["14"]["test"] == {"loss": test["loss"], "closeness": 0}
    assert re.search(r"\n  28 valid +loss [0-9.]+  closeness -14\n", format_status(status))


def test_a_steps_rows_are_found_without_reading_the_log():
    class Counted(io.BytesIO):
        lines = 0

        def __next__(self):
            self.lines += 1
            return super().__next__()

    rows = [{"step": step, "split": split} for step in range(0, 20_000, 2) for split in ("train", "valid")]
    log = Counted(b"".join(map(to_line, rows[:9])) + b"torn\n" + b"".join(map(to_line, rows[9:])) + b'{"st')

    for step in (0, 8, 9, 12_346, 19_998, 20_000):
        assert rows_at(log, step) == [row for row in rows if row["step"] == step]
    assert 0 < log.lines < 200
    assert rows_at(io.BytesIO(), 0) == []
