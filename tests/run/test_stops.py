import os
import signal
import time
from pathlib import Path

import pytest

import internals
import onward
import toy
from processes import Process, call
from runs import assert_same_run, events, saved, starts

STOPS = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]


def signal_in_step(step, *numbers):
    """To the whole process group, as a terminal or a scheduler sends them."""

    def in_step(run, _objects):
        for number in numbers if run.step + 1 == step else ():
            os.killpg(0, number)
            time.sleep(0.2)  # time enough for a worker to die of it

    return in_step


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("number", STOPS, ids=lambda number: number.name)
def test_a_signal_saves_at_the_next_boundary_and_exits(number, workers):
    toy.train("whole")

    stopped = call(toy.train, "run", in_step=signal_in_step(7, number), workers=workers)

    assert stopped.status == 128 + number
    assert stopped.err.endswith(
        f"run: saved step 7 and stopped for {number.name}. The same command resumes.\n"
    )
    assert "Traceback" not in stopped.err
    assert events("run", "stop")[0]["reason"] == number.name
    toy.train("run")
    assert starts("run") == [0, 7]
    assert_same_run("run", "whole")


def test_a_signal_in_the_last_step_loses_nothing():
    toy.train("whole", log_every=5)

    call(toy.train, "run", in_step=signal_in_step(12, signal.SIGTERM), log_every=5)
    toy.train("run", log_every=5)

    assert starts("run") == [0, 12]
    assert_same_run("run", "whole")


def test_a_second_sigterm_still_saves():
    stopped = call(toy.train, "run", in_step=signal_in_step(7, signal.SIGTERM, signal.SIGTERM))

    assert (stopped.status, saved("run")[-1]) == (128 + signal.SIGTERM, 7)


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_at_once_even_during_a_save():
    def train():
        def stall(run, objects):
            if run.step == 5:
                internals.settle(run)
                os.fsync = lambda _: time.sleep(600)
            signal_in_step(7, signal.SIGINT, signal.SIGINT)(run, objects)

        toy.train("run", in_step=stall, workers=2)

    assert "KeyboardInterrupt" in call(train).err
    assert saved("run") == [0, 3]
    toy.train("whole")
    toy.train("run")
    assert_same_run("run", "whole")


def test_the_users_handlers_are_back_after_the_loop():
    def train():
        mine = lambda *_: None  # noqa: E731
        for number in STOPS:
            signal.signal(number, mine)
        during = []
        toy.train("run", steps=1, in_step=lambda *_: during.extend(map(signal.getsignal, STOPS)))
        return [handler is mine for handler in (*during, *map(signal.getsignal, STOPS))]

    assert call(train).ok().value == [False] * 3 + [True] * 3


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")
def test_no_worker_outlives_a_killed_parent():
    class Stuck:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            Path(f"worker-{os.getpid()}").touch()
            time.sleep(600)

    process = Process(toy.train, "run", data=Stuck(), workers=2)
    process.wait_until(lambda: len(list(Path().glob("worker-*"))) == 2)
    workers = [path.name.removeprefix("worker-") for path in Path().glob("worker-*")]
    assert all(map(is_alive, workers))

    os.kill(process.pid, signal.SIGKILL)

    deadline = time.monotonic() + 60
    while any(map(is_alive, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_an_exception_saves_no_half_done_step():
    def fail(run, objects):
        if run.step == 5:
            objects["model"][0].weight.data.fill_(7)
            run.keep("best")
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        toy.train("run", in_step=fail)

    assert saved("run") == [0, 3]
    assert events("run", "fail")[0]["reason"] == "ZeroDivisionError"
    toy.train("whole")
    toy.train("run")
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_a_time_limit_stops_the_run_and_the_same_command_goes_on():
    toy.train("whole")

    stopped = call(toy.train, "run", time_limit="2s", in_step=lambda *_: time.sleep(0.3))

    assert stopped.status == 128 + signal.SIGALRM
    assert "stopped for the time limit" in stopped.err
    toy.train("run", time_limit="3h50m")
    assert starts("run")[1] < 12
    assert_same_run("run", "whole")


@pytest.mark.parametrize(("step", "save"), [(1, 0), (600, 5), (10, 900)])
def test_the_limit_leaves_room_for_the_next_step_and_the_save(step, save):
    limit, now = (3 * 60 + 50) * 60, 0
    is_due = internals.time_limit(limit, lambda: now, longest_save=save)
    while not is_due():
        now += step

    assert limit - 60 - step <= now + 2 * save <= limit - 60


@pytest.mark.parametrize("limit", ["soon", "10", "0s", "-1h"])
def test_a_limit_needs_its_units(limit):
    with pytest.raises(onward.OnwardError, match="such as 3h50m"):
        onward.Run("run", time_limit=limit)


def test_a_signal_during_the_last_save_keeps_the_next_stage_from_starting():
    def two_stages():
        class Alarm:
            def state_dict(self):
                return os.killpg(0, signal.SIGTERM) if run.step == 2 else None

            def load_state_dict(self, state):
                pass

        run = onward.Run("run", alarm=Alarm())
        list(run.batches(steps=2))
        toy.train("second")

    assert call(two_stages).status == 128 + signal.SIGTERM
    assert (saved("run"), saved("second")) == ([0, 2], [])
