"""When to validate, and what follows from the scores. All that must survive a kill is in `run.state`."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from onward.data.order import Order
from onward.data.streams import is_stream
from onward.distributed.group import Group
from onward.errors import OnwardError
from onward.intervals import Moments
from onward.metrics.progress import format_values, say
from onward.run.boundary import should_stop
from onward.run.callback import LoopCallback
from onward.run.context import RunContext
from onward.run.rescue import saving_on_failure
from onward.run.run import Run
from onward.trainer.callbacks.best import TRAIN_LOSS, BestTracker
from onward.trainer.config.settings import Settings
from onward.trainer.evaluation import Evaluation
from onward.trainer.optim.groups import OptimizerGroup, carried_plateaus, forget_plateau_records
from onward.trainer.optim.update import Update
from onward.trainer.train_state import TrainState

_VALIDATED, _LOSSES = "validated", "losses_since_validation"
_SOURCE_VALIDATED = "source_validated"


def carried_validation_state(
    source: Mapping[Any, Any], groups: list[OptimizerGroup], is_comparable: bool
) -> dict[Any, Any]:
    """From another run's state. Its best checkpoints stay there, so records and patience start anew."""
    state = carried_plateaus(source, groups)
    if not is_comparable:
        forget_plateau_records(state)
    elif state:
        state[_SOURCE_VALIDATED] = source.get(_VALIDATED)
        state |= {_LOSSES: source[_LOSSES]} if _LOSSES in source else {}
    return state


def _metrics_in_use(parts: TrainState, best_tracker: BestTracker) -> set[str | None]:
    watched = {group.watched_metric(best_tracker) for group in parts.optimizer_groups}
    return (watched | {monitor.metric for monitor in best_tracker.monitors.values()}) - {None}


class ValidationCallback(LoopCallback):
    """Validates when that is due, ranks the checkpoints, and steps the plateau schedules."""

    def __init__(
        self,
        ranks: Group,
        parts: TrainState,
        settings: Settings,
        best_tracker: BestTracker,
        update: Update,
    ) -> None:
        self._parts = parts
        self._moments = Moments.of(settings.eval.every, settings.eval.at)
        self._best_tracker = best_tracker
        self._update = update
        self._needs_train_loss = TRAIN_LOSS in _metrics_in_use(parts, best_tracker)
        has_plateaus = any(group.watches_for_plateaus for group in parts.optimizer_groups)
        self._evaluations = {}
        evaluation = partial(Evaluation, ranks, parts.objective, spared=parts.spared_generators)
        if "valid" in parts.data:
            self._evaluations["valid"] = evaluation(parts.data["valid"], settings)
        elif (
            _metrics_in_use(parts, best_tracker) != {TRAIN_LOSS}
            if self._needs_train_loss
            else has_plateaus or settings.eval.patience
        ):
            raise OnwardError(
                "eval.best, eval.patience or schedule.name=plateau needs a validation score, and the task "
                f"has no validation data. Give it some, or set eval.best={TRAIN_LOSS}."
            )
        if settings.eval.train:
            train, valid = parts.data["train"], parts.data.get("valid")
            if valid is None or is_stream(train) or is_stream(valid):
                raise OnwardError(
                    "eval.train needs training and validation data that have lengths. Leave it out."
                )
            chosen = Order(len(train), settings.seed, True, None).take(0, 0, min(len(train), len(valid)))
            self._evaluations["train_part"] = evaluation(train, settings, chosen)
        self.is_wanted = bool(self._evaluations) or self._needs_train_loss

    def on_step_end(self, run: Run) -> None:
        self._add_losses(run)

    def on_save(self, context: RunContext) -> None:
        self._add_losses(context.run)  # `Update` comes first, and has just fetched the last of them

    def _add_losses(self, run: Run) -> None:
        for loss in self._update.losses if self._needs_train_loss else ():
            total, steps = run.state.get(_LOSSES, (0.0, 0))
            run.state[_LOSSES] = total + loss, steps + 1
        self._update.losses.clear()

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        checkpointer, state, at = context.checkpointer, context.tracked.state, context.state.position
        if checkpointer.ranking is None:  # the first boundary of this start
            self._forget_outdated(context)
            checkpointer.ranking = self._best_tracker.kept(state)
        if not self.is_wanted or (latest := state.get(_VALIDATED)) == at.step:
            return
        if is_last or latest is None or self._moments.include(at.step, at.epoch, at.batch_index):
            self._update.require_finite_so_far()
            self._add_losses(context.run)
            with context.account.of("validating"):
                self._validate(context)

    def _forget_outdated(self, context: RunContext) -> None:
        restorer, state = context.checkpointer.restorer, context.tracked.state
        if self._best_tracker.forget_outdated(state, restorer.changes):
            state.pop(_VALIDATED, None)
            forget_plateau_records(state)
        if restorer.manifest and restorer.manifest.fork:  # whose source has cleared some checkpoints
            self._best_tracker.forget_all_but(state, {*restorer.manifest.kept.values()})

    def _validate(self, context: RunContext) -> None:
        """A validation cut short by a stop leaves no mark, so the resumed run does it first."""
        run = context.run
        rows: dict[str, dict[str, Any]] = {"valid": {}}
        with (
            saving_on_failure(context),
            self._parts.average.in_place() if self._parts.average else nullcontext(),
        ):
            for split, evaluation in self._evaluations.items():
                if (scores := evaluation.scores(partial(should_stop, context))) is None:
                    return
                rows[split] = scores
        scores = rows["valid"]
        if losses := run.state.get(_LOSSES):
            scores[TRAIN_LOSS] = losses[0] / losses[1]
        notes = [f"{monitor} so far" for monitor in self._best_tracker.enter(run.state, run.step, scores)]
        # One that is due only because the run ends must not steer it, in case it is made longer.
        is_scheduled = self._moments.include(run.step, run.epoch, run.batch_index)
        steers = is_scheduled or _VALIDATED not in run.state
        if steers:
            self._best_tracker.wait(run.state, scores)
        if _SOURCE_VALIDATED in run.state:  # a plateau that is carried on counts each validation once
            steers = run.state.pop(_SOURCE_VALIDATED) != run.step and is_scheduled
        if steers:
            run.state.pop(_LOSSES, None)
            dropping = [
                group
                for group in self._parts.optimizer_groups
                if group.step_plateau(run.state, scores, self._best_tracker)
            ]
            notes += [f"{group.column('lr')} drops" for group in dropping]
        run.state[_VALIDATED] = run.step
        context.checkpointer.ranking = self._best_tracker.kept(run.state)
        for name, step in context.checkpointer.ranking.items():
            if step == run.step:
                context.checkpointer.keep(name, may_change=False)
        for split, values in rows.items():
            run.log(split, **values)
            if values:
                note = f"  ({', '.join(notes)})" if notes and split == "valid" else ""
                say(f"step {run.step}  {split}  {format_values(values)}{note}")


class EarlyStoppingCallback(LoopCallback):
    """Ends the run when `patience` validations in a row have set no record."""

    def __init__(self, best_tracker: BestTracker, patience: int) -> None:
        self._best_tracker = best_tracker
        self._patience = patience

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        if not is_last and self._best_tracker.waited(context.tracked.state) >= self._patience:
            say(f"Stopping early: {self._patience} validations brought no better checkpoint.")
            context.run.finish()


class MilestoneCallback(LoopCallback):
    """Keeps the checkpoints of the given steps or epochs for good."""

    def __init__(self, moments: Moments) -> None:
        self._moments = moments

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        at = context.state.position
        if self._moments.include(at.step, at.epoch, at.batch_index) and (at.step or not self._moments.every):
            name, manifest = f"milestone-{at.step}", context.checkpointer.restorer.manifest
            if not (manifest and name in manifest.kept):  # as at a resume from that step
                context.checkpointer.keep(name, may_change=False)
