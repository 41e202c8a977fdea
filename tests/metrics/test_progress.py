import os
import pty
import sys
from contextlib import suppress

import pytest

from onward import train
from onward.metrics.progress import Progress, format_values
from processes import call
from runs import metrics, saved
from trainer import toy


def show_all(first, total, seconds_a_step, extra=lambda: None):
    now = 0.0
    with Progress(first, total, clock=lambda: now) as progress:
        now += 100  # set-up, which is no part of the pace
        for step in range(first + 1, total + 1):
            now += seconds_a_step
            progress.show(step, {"loss": 1 / step})
        extra()


def on_a_terminal(monkeypatch, term, extra=lambda: None):
    monkeypatch.setenv("TERM", term)
    monkeypatch.setenv("COLUMNS", "100")
    screen, terminal = pty.openpty()
    with open(terminal, "w", encoding="utf-8") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        show_all(0, 3, 60, extra)
    shown = b""
    with open(screen, "rb", buffering=0) as reader, suppress(OSError):  # how Linux says that it has ended
        while chunk := reader.read(4096):
            shown += chunk
    return shown.decode()


def test_off_a_terminal_a_plain_line_comes_every_ten_seconds(capsys):
    show_all(first=1000, total=1010, seconds_a_step=3)

    assert capsys.readouterr() == (
        "",
        "step 1001/1010  loss 0.000999\n"
        "step 1005/1010  0:00:15 left  loss 0.000995\n"
        "step 1009/1010  0:00:03 left  loss 0.0009911\n"
        "step 1010/1010  0:00:00 left  loss 0.0009901\n",
    )


def test_on_a_terminal_a_bar_shows_the_time_left(monkeypatch, capsys):
    shown = on_a_terminal(monkeypatch, "xterm", extra=lambda: print("the task's own output"))

    assert "━" in shown
    assert "step 2/3  0:01:00 left  loss 0.5" in shown
    assert shown.index("\x1b[?25h") < shown.index("step 1/3")  # a kill must not leave the cursor hidden
    assert capsys.readouterr().out == "the task's own output\n"


def test_a_terminal_that_cannot_draw_gets_plain_lines(monkeypatch):
    assert on_a_terminal(monkeypatch, "dumb").splitlines()[1] == "step 2/3  0:01:00 left  loss 0.5"


def test_the_trainers_last_line_shows_the_last_row(capsys):
    train(toy.Toy(), dir="run", steps=6)

    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("step 6/6")]
    assert format_values({"loss": metrics("run", "train")[-1]["loss"]}) in line


@pytest.mark.parametrize(("stop_at", "status", "step"), [(None, 0, 28), (("step", 11), 143, 11)])
def test_a_run_outlives_the_reader_of_its_messages(stop_at, status, step):
    def train_into_a_closed_pipe():
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 2)
        toy.train("run", stop_at=stop_at)

    assert call(train_into_a_closed_pipe).status == status
    assert saved("run")[-1] == step
