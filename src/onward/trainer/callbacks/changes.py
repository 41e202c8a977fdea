"""Applies the settings that change along a run: at a restart, and from phase to phase."""

from collections.abc import Iterator

from onward.checkpoint.manifest import Manifest
from onward.metrics.progress import say
from onward.run.callback import LoopCallback
from onward.run.context import RunContext
from onward.trainer.task import say_what_was_read
from onward.trainer.train_state import TrainState


class ChangesCallback(LoopCallback):
    """Fits the restored state to the settings at the first boundary, and freezes as each phase says."""

    def __init__(self, parts: TrainState) -> None:
        self._parts = parts
        self._has_begun = False

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        parts = self._parts
        parts.phases.leave()
        if not self._has_begun:
            self._has_begun = True
            say_what_was_read(parts.objective.task)
            self._fit_to_settings(context)
        parts.freezer.apply(parts.phases.number())

    def on_close(self, run: object) -> None:
        self._parts.phases.leave()

    def _fit_to_settings(self, context: RunContext) -> None:
        parts, restorer = self._parts, context.checkpointer.restorer
        sections = {key.partition(".")[0] for key in restorer.changes}
        for group in parts.optimizer_groups if sections & {"optimizer", "models"} else ():
            if group.drop_state_that_lacks_something():
                say(f"`{group.tracked_as}` starts afresh: its new settings need other state.")
        if parts.average:
            parts.average.catch_up()
        if restorer.manifest and restorer.manifest.format == 1:
            for reason in self._changes_since_format_1(restorer.manifest):
                context.log.note_inexact(context.state.position.step, reason)
        if not parts.is_new:
            parts.freezer.resume(parts.phases.number(), bool(sections & {"freeze", "phases", "task"}))

    def _changes_since_format_1(self, manifest: Manifest) -> Iterator[str]:
        objective = self._parts.objective
        if objective.spares_recurrent_layers:
            yield "its recurrent layers now compute in float32"
        if objective.device.type == "cuda" and objective.precision == "fp16" and self._parts.average:
            yield "its moving average now leaves out the steps that overflow"
        if objective.device.type == "cuda" and any(group.clip for group in self._parts.optimizer_groups):
            yield "clipping now leaves a norm just under its limit alone"
        was_plain = (
            manifest.processes == 1 and objective.precision == "fp32" and not manifest.identity["compile"]
        )
        if objective.is_sharded and not was_plain:
            yield "parallel=fsdp now adds in one order on any number of processes"
