"""Sends a run's log to MLflow or Weights & Biases."""

from collections.abc import Sequence

from onward.metrics.jsonl import METRICS
from onward.metrics.trackers.sidecars import Ending, Sidecars
from onward.run.callback import LoopCallback
from onward.run.context import RunContext


class TrackerCallback(LoopCallback):
    """Starts the trackers' processes at the first boundary, and ends them once the log is complete."""

    def __init__(self, trackers: Sequence[str]) -> None:
        self._trackers = list(trackers)
        self._sidecars: Sidecars | None = None

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        if self._sidecars or context.log.is_held or not context.group.is_rank_zero:
            return
        context.log.open()
        restorer, folder = context.checkpointer.restorer, context.folder
        run = {
            "id": context.log.run_file.id,
            "name": folder.key.rpartition("/")[2],
            "settings": restorer.hyperparameters.built | restorer.identity,
        }
        self._sidecars = Sidecars(self._trackers, folder.local / METRICS, run)

    def after_close(self, ending: Ending | None) -> None:
        if self._sidecars and ending:
            self._sidecars.close(ending)
        elif self._sidecars:
            self._sidecars.kill()
