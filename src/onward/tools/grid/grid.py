"""Trains the points of a grid in turn, each in a fork, as `onward train` would train it alone.

This process loads torch only after its last fork, since neither CUDA nor OpenMP survives one. Under torchrun
every rank does all this, and the forks of one point join each other afresh.
"""

import os
import signal
import sys
from functools import partial
from typing import NoReturn

from onward.checkpoint.layout import is_run
from onward.errors import OnwardError, RunFailure
from onward.metrics.progress import mute, say
from onward.run.kill_plan import drill_directory
from onward.storage.folder import open_folder
from onward.tools.grid.forks import Ending, Forks, Report
from onward.tools.grid.points import Plan, Point
from onward.tools.status import format_status, statuses_of
from onward.trainer.config.sweeps import Sweep

_STOPS = {128 + stop: stop for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM)}


class Grid:
    """Checks all points, trains those that have not finished, and shows their scores."""

    def __init__(self, began: float, accept_changes: bool) -> None:
        self._began = began
        self._accept_changes = accept_changes
        self._is_one_of_several = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
        self._is_rank_zero = not self._is_one_of_several or os.environ["RANK"] == "0"
        self._torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._has_trained = False
        # Without torchrun's, the processes would meet at a store that ends with each point.
        if self._is_one_of_several and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            raise OnwardError("A grid on several processes needs torchrun's store. Start them with torchrun.")
        self._forks = Forks()

    def train(self, what: str, sweep: Sweep) -> None:
        mute(not self._is_rank_zero)
        checked = self._forks.run(partial(self._check, what, sweep))
        if stop := self._stop_signal(checked):
            self._stop(stop, "before its first point", is_told=False, requeue=False)
        if checked.status or checked.report is None:
            if checked.status > 128:  # or else the fork has said why
                say(f"Signal {checked.status - 128} ended the check of the points. Nothing was trained.")
            sys.exit(checked.status or 1)

        plan: Plan = checked.report
        failed = []
        for number, point in enumerate(plan.points, start=1):
            place = f"{number} of {len(plan.points)}"
            say(f"Point {place}: {point.dir}{' has finished.' * point.is_done}")
            if point.is_done:
                continue
            ending = self._forks.run(partial(self._train_point, plan, point))
            self._has_trained |= ending.status == 0
            if stop := self._stop_signal(ending):
                self._stop(stop, f"at point {place}", bool(ending.report), plan.requeue)
            if self._torchrun not in (None, os.getppid()):
                raise RunFailure("torchrun has ended. The same command resumes.")
            if ending.status:
                say(f"{point.dir} has failed, with exit status {ending.status}.")
                failed.append(point.name)
        self._forks.stop_listening()
        self._conclude(plan, failed)

    def _check(self, what: str, sweep: Sweep, report: Report) -> None:
        from onward.tools.grid.plan import plan_grid

        report(plan_grid(what, sweep, self._accept_changes))

    def _train_point(self, plan: Plan, point: Point, report: Report) -> None:
        from onward.run.stops import Stopped
        from onward.tools.grid.training import train_point

        try:
            train_point(plan, point, self._began, self._accept_changes, self._has_trained)
        except Stopped:
            report(True)
            raise

    def _stop_signal(self, ending: Ending) -> signal.Signals | None:
        return _STOPS.get(ending.status) or self._forks.signal

    def _stop(self, stop: signal.Signals, place: str, is_told: bool, requeue: bool) -> NoReturn:
        """Leave. `is_told` means that a fork has stopped in good order, and so told SLURM and torchrun."""
        reason = "the time limit" if stop is signal.SIGALRM else stop.name
        say(f"The grid stopped for {reason} {place}. The same command resumes.")
        requeue &= self._has_trained and self._is_rank_zero
        if not is_told and (requeue or self._torchrun) and stop is not signal.SIGTERM:
            from onward.tools.grid.training import stop_between_runs

            stop_between_runs(stop, requeue)
        sys.exit(128 + stop)

    def _conclude(self, plan: Plan, failed: list[str]) -> None:
        if self._is_rank_zero and not drill_directory():
            runs = [folder for point in plan.points if is_run(folder := open_folder(point.dir))]
            say(f"\n{format_status(statuses_of(runs))}" if runs else "")
        if self._is_one_of_several:  # torchrun would end rank 0 as soon as another had left with an error
            from onward.distributed.launch import join

            failed = list(dict.fromkeys(name for names in join().share("the grid", failed) for name in names))
        if failed:
            listed = "".join(f"\n  {name}" for name in failed)
            share = f"{len(failed)} of {len(plan.points)}"
            raise RunFailure(f"{share} points failed. The same command tries them again.{listed}")
