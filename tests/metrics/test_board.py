import math
from contextlib import closing
from pathlib import Path

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from onward.metrics.metrics_log import BOARD, Board


def write(first_step, rows):
    with closing(Board(Path(), first_step)) as board:
        for row in rows:
            board.add({"split": "train", **row})


def read():
    reader = EventAccumulator(BOARD, tensor_size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
    }


def test_each_start_hides_what_it_will_write_again_even_if_clocks_disagree(monkeypatch):
    for start, (first_step, clock) in enumerate([(0, 2e9), (3, 1e9), (1, 1.5e9)]):
        monkeypatch.setattr("time.time", lambda clock=clock: clock)
        write(first_step, [{"step": step, "start": start} for step in range(first_step, first_step + 4)])

    assert read() == {"train/start": [(0, 0), (1, 2), (2, 2), (3, 2), (4, 2)]}


def test_only_numbers_that_can_be_drawn_are_written():
    write(0, [{"step": 1, "loss": 0.5, "ids": [1], "note": "x", "nan": math.nan, "huge": 10**400}])

    assert read() == {"train/loss": [(1, 0.5)]}


def test_a_file_torn_by_a_kill_does_not_hide_the_next():
    write(0, [{"step": step, "loss": 1} for step in (1, 2, 3)])
    (file,) = Path(BOARD).iterdir()
    file.write_bytes(file.read_bytes()[:-5])
    write(3, [{"step": step, "loss": 2} for step in (3, 4)])

    assert read() == {"train/loss": [(1, 1), (2, 1), (3, 2), (4, 2)]}
