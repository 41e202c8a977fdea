"""Trains one point of a grid, in a process of its own, unless the time has run out."""

import signal
import time
from contextlib import suppress

from onward.distributed.group import PeerLost
from onward.distributed.launch import forgo_restarts, join
from onward.intervals import parse_duration
from onward.run.kill_plan import drill_directory
from onward.run.stops import Stopped, Stops, requeue_slurm_job, slurm_seconds_left
from onward.tools.grid.plan import config_of
from onward.tools.grid.points import Plan, Point
from onward.trainer.train_state import newest_manifest
from onward.trainer.trainer import Trainer

_OUT_OF_TIME = (128 + signal.SIGALRM, 128 + signal.SIGUSR1)


def train_point(plan: Plan, point: Point, began: float, accept_changes: bool, has_trained: bool) -> None:
    """Raise `Stopped` if the grid must stop. `has_trained` tells whether this start has finished a point."""
    group, config = join(), config_of(point)
    if has_trained and group.broadcast(_is_out_of_time(config.settings.time_limit, began, plan), 0):
        stop_between_runs(signal.SIGALRM, plan.requeue and group.is_rank_zero)
        with suppress(PeerLost):  # torchrun ends the others as soon as one has left
            group.share("the exit", None)
        raise Stopped(128 + signal.SIGALRM)
    try:
        Trainer(config).train(accept_changes, began)
    except Stopped as stop:
        # A run requeues its job only if it has taken a step, and knows nothing of the points before it.
        if plan.requeue and has_trained and stop.code in _OUT_OF_TIME and group.is_rank_zero:
            newest = newest_manifest(point.dir)
            if not newest or newest.step == (point.step or 0):
                requeue_slurm_job()
        raise


def stop_between_runs(cause: signal.Signals, may_requeue: bool) -> None:
    """Tell SLURM and torchrun what an open run would have told them."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which both send from now on
    if may_requeue and 128 + cause in _OUT_OF_TIME:
        requeue_slurm_job()
    forgo_restarts(cause)


def _is_out_of_time(time_limit: str | None, began: float, plan: Plan) -> bool:
    """Tell whether the time would run out in the point's set-up, which does not look at the clock."""
    own = parse_duration("time_limit", time_limit) - (time.monotonic() - began) if time_limit else None
    limits = [seconds for seconds in (own, slurm_seconds_left()) if seconds is not None]
    if drill_directory() or not limits:
        return False
    return Stops(min(limits) - plan.set_up_seconds).is_wanted_now(longest_save=0)
