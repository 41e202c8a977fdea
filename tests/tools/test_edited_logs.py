"""Whatever an edit or damage leaves in the logs, the commands that read them still answer."""

import json
from pathlib import Path

import pytest

from commands import cli, replay
from onward import OnwardError, train
from runs import events, metrics
from tools.line import Line

ODD = [None, "x", -1, 10**400, 1e30, float("nan"), [[1]], {"training": "abc"}, {"training": 1e30}]
RUBBISH = b"\0\xff\xfe\n[1]\n" + b"[" * 10**4 + b'\n{"step": 3, "spl\n'


def append(log, rows):
    with open(f"run/{log}", "ab") as file:
        file.write(RUBBISH + "".join(f"{json.dumps(row)}\n" for row in rows).encode())


def test_any_field_of_an_event_may_hold_anything():
    train(Line(), dir="run", steps=2)
    train(Line(), dir="run", steps=4, optimizer={"lr": 0.1}, accept_changes=True)
    rows = [json.loads(line) for line in Path("run/events.jsonl").read_text().splitlines()]
    assert events("run", "change") and events("run", "timing")

    append("events.jsonl", [row | {key: odd} for row in rows for key in row for odd in ODD] + rows)

    assert "4 of 4" in cli("status", "run")
    assert "on 1 run" in cli("report", "run", "--out", "a.html")
    assert replay("run", 4)["confirmed"]


@pytest.mark.parametrize(("edit", "confirmed"), [({"loss": "x"}, None), ({"step": 2**62}, True)])
def test_an_edited_row_of_the_metrics(edit, confirmed):
    train(Line(), dir="run", steps=2)
    (row,) = metrics("run")
    Path("run/metrics.jsonl").write_bytes(b"")

    append("metrics.jsonl", [row | edit])

    assert "2 of 2" in cli("status", "run")
    assert "on 1 run" in cli("report", "run", "--out", "a.html")
    assert replay("run", 1)["confirmed"] is confirmed


def test_an_event_cannot_bring_in_code_from_inside_the_folder():
    train(Line(), dir="run", steps=2)
    Path("run/planted.py").write_text("open('ran', 'w').close()")
    change = {"task.name": {"was": "run/planted.py:Line", "now": "tools.line:Line"}}
    append("events.jsonl", [{"event": "change", "step": 2, "changes": change}])

    for work in (lambda: replay("run", 1), lambda: cli("fork", "run", "fork", "--checkpoint=0")):
        with pytest.raises(OnwardError, match="lies inside that folder"):
            work()
    assert not Path("ran").exists()
