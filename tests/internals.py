"""The only module of the tests that reaches into a live run, the trainer or the drill.

Each function imports what it needs, so that a change to one private piece fails only the tests that use it.
Those that patch without a `monkeypatch` are for a process of the test's own.
"""

import os
import random
import threading
from unittest.mock import patch

import onward


def wait_for_save(run):
    """Wait until the save under way is whole, and raise its failure if it had one."""
    run._context.checkpointer.writer.wait()


def wait_for_writer(run):
    """Wait until the save under way has ended, and leave its failure for the run to find."""
    run._context.checkpointer.writer._done.wait()


def settle(run, _objects=None):
    """Wait for the save and the witness, and write out the log, so that a kill leaves a known state."""
    wait_for_save(run)
    run._context.log.flush()
    for thread in threading.enumerate():
        if thread.name == "onward-witness":
            thread.join()


def note_runs():
    """Return a list that gains each Run that this process opens from now on, such as the trainer's."""
    runs, init = [], onward.Run.__init__

    def noting(run, *args, **kwargs):
        init(run, *args, **kwargs)
        runs.append(run)

    onward.Run.__init__ = noting
    return runs


def has_a_signal(run):
    return bool(run._context.stops.signal)


def digest(run, name):
    """The digest that a save would now give the tracked object."""
    return run._context.tracked.digest(name)


def put_the_clock_ahead(run, seconds):
    """Add `seconds()` to the clock of the run's time limit."""
    stops = run._context.stops
    clock = stops._clock
    stops._clock = lambda: clock() + seconds()


def time_limit(seconds, clock, longest_save):
    """Return the function that a run asks between steps whether it must stop for time."""
    from onward.run.stops import Stops

    stops = Stops(seconds, clock)

    def is_due():
        stops.check_the_clock(longest_save)
        return stops.signal is not None

    return is_due


def set_storage_timeout(run, seconds):
    run._context.folder.storage._connection._seconds = seconds


def save_no_sooner_than(seconds):
    """Set the shortest interval that a run chooses by itself."""
    from onward.checkpoint import cadence

    cadence.SHORTEST_SECONDS = seconds


def spot_check_every(steps):
    from onward.trainer.optim import checks

    checks.SPOT_CHECK_EVERY, checks._TIME_SHARE = steps, 1


def save_even_without_news():
    """Make a run save again at once what it has restored."""
    from onward.checkpoint.checkpointer import Checkpointer

    Checkpointer.has_news = lambda *_: True


def mock_tracker_starts():
    """A context whose mock is called in place of each start of the trackers' processes."""
    return patch("onward.run.tracker_callback.Sidecars")


def pretend_processor(monkeypatch, name):
    monkeypatch.setattr("onward.run.environment._processor", lambda: name)


def pretend_fastest_precision(monkeypatch, precision):
    monkeypatch.setattr("onward.trainer.train_state.fastest_precision", lambda _: precision)


def pretend_syncs_are_costly(monkeypatch):
    """Make the trainer look at its numbers late, as it does on a GPU."""
    monkeypatch.setattr("onward.trainer.optim.update.syncs_are_costly", lambda _: True)


def allow_unused_settings(monkeypatch):
    monkeypatch.setattr("onward.trainer.trainer.require_effect_in_training", lambda *_: None)


def always_strict(operators, device):
    from onward.run.kernels import always_strict

    return always_strict(operators, device)


def keeping_freed_memory():
    from onward.trainer.memory import keeping_freed_memory

    return keeping_freed_memory()


def better_direction(score):
    """Whether the trainer takes the "min" or the "max" of a score with this name as the best."""
    from onward.trainer.callbacks.best import Monitor

    return Monitor.of(score).mode


def describe_example(data, index, example):
    from onward.tools.replay.examples import describe

    return describe(data, index, example)


def drill(start, counts, kills, scratch):
    """Drill with `start(count)`, which gives the processes' outcomes, in place of a new interpreter.

    Returns whether it passed and what it said. If it passed, also the step at which the last start
    went on, and the folders of the undisturbed run and the killed one.
    """
    from onward.run.kill_plan import DRILL_VARIABLE, stand_in
    from onward.tools.drill.drill import _Drill
    from onward.tools.drill.starts import Start

    class ForkingDrill(_Drill):
        def _start(self, series, number, order):
            directory = self._scratch / series / f"start-{number + 1}"
            directory.mkdir(parents=True)
            order.write(directory)
            with patch.dict(os.environ, {DRILL_VARIABLE: str(directory)}):
                outcomes = start(self._count(number))
            (directory / "output.txt").write_text(outcomes.err)
            self.latest = Start(directory, max(outcomes.statuses, key=abs), 0.0)
            return self.latest

    lines = []
    forking = ForkingDrill(["the", "command"], counts, scratch, lines.append)
    if not forking.run(kills, random.Random(0)):
        return False, lines, None, None
    first = next(forking.latest.boundaries())
    folders = [stand_in(scratch / series / "start-1", first["run"]) for series in ("undisturbed", "killed")]
    return True, lines, first["step"], folders


def keep_no_weight_whole():
    """Have a model that is built in parts free all it can. Return a list of the bytes freed, which grows."""
    from onward.distributed.sharded import building

    freed, release = [], building.give_back
    building.WHOLE_BYTES = 0
    building.give_back = lambda start, end: freed.append(end - start) or release(start, end)
    return freed
