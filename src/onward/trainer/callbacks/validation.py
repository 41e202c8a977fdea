"""When to validate, and what follows from the scores. All that must survive a kill is in `run.state`."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import Any

from onward.data.order import Order
from onward.data.streams import is_stream
from onward.distributed.group import Group
from onward.errors import OnwardError
from onward.intervals import Moments
from onward.metrics.progress import format_values, say
from onward.run.run import Run
from onward.trainer.callbacks.best import TRAIN_LOSS, BestTracker
from onward.trainer.config.settings import Settings
from onward.trainer.evaluation import Evaluation
from onward.trainer.optim.groups import OptimizerGroup, carried_plateaus, forget_plateau_records
from onward.trainer.train_state import TrainState

_VALIDATED, _LOSSES = "validated", "losses_since_validation"
_SOURCE_VALIDATED = "source_validated"


def carried_validation_state(
    source: Mapping[Any, Any], optimizer_groups: list[OptimizerGroup], is_comparable: bool
) -> dict[Any, Any]:
    """From another run's state. Its best checkpoints stay there, so records and patience start anew."""
    state = carried_plateaus(source, optimizer_groups)
    if not is_comparable:
        forget_plateau_records(state)
    elif state:
        state[_SOURCE_VALIDATED] = source.get(_VALIDATED)
        state |= {_LOSSES: source[_LOSSES]} if _LOSSES in source else {}
    return state


class Validation:
    def __init__(self, group: Group, parts: TrainState, settings: Settings) -> None:
        self._parts = parts
        self._moments = Moments.of(settings.eval.every, settings.eval.at)
        self.best_tracker = BestTracker(settings)
        watched = [
            optimizer_group.watched_metric(self.best_tracker) for optimizer_group in parts.optimizer_groups
        ]
        metrics = [monitor.metric for monitor in self.best_tracker.monitors.values()]
        self.needs_train_loss = TRAIN_LOSS in (*watched, *metrics)
        self._evaluations = {}
        if "valid" in parts.data:
            self._evaluations["valid"] = Evaluation(group, parts.objective, parts.data["valid"], settings)
        elif (self.needs_train_loss and {*watched, *metrics} - {None, TRAIN_LOSS}) or (
            not self.needs_train_loss and (any(watched) or settings.eval.patience)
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
            self._evaluations["train_part"] = Evaluation(group, parts.objective, train, settings, chosen)
        self.is_wanted = bool(self._evaluations) or self.needs_train_loss

    def note_loss(self, run: Run, loss: float) -> None:
        total, steps = run.state.get(_LOSSES, (0.0, 0))
        run.state[_LOSSES] = total + loss, steps + 1

    def forget_outdated(self, run: Run, changed: Collection[str]) -> None:
        if self.best_tracker.forget_outdated(run.state, changed):
            run.state.pop(_VALIDATED, None)
            forget_plateau_records(run.state)

    def is_due(self, run: Run, is_last: bool) -> bool:
        is_time = is_last or self._moments.include(run.step, run.epoch, run.batch_index)
        latest = run.state.get(_VALIDATED)
        return self.is_wanted and latest != run.step and (is_time or latest is None)

    def perform(self, run: Run, should_stop: Callable[[], bool]) -> None:
        """A validation cut short by a stop leaves no mark, so the resumed run does it first."""
        rows: dict[str, dict[str, Any]] = {"valid": {}}
        with self._parts.average.in_place() if self._parts.average else nullcontext():
            for split, evaluation in self._evaluations.items():
                if (scores := evaluation.scores(should_stop)) is None:
                    return
                rows[split] = scores
        scores = rows["valid"]
        if losses := run.state.get(_LOSSES):
            scores[TRAIN_LOSS] = losses[0] / losses[1]
        notes = [f"{monitor} so far" for monitor in self.best_tracker.enter(run.state, run.step, scores)]
        # One that is due only because the run ends must not steer it, in case it is made longer.
        is_scheduled = self._moments.include(run.step, run.epoch, run.batch_index)
        steers = is_scheduled or _VALIDATED not in run.state
        if steers:
            self.best_tracker.wait(run.state, scores)
        if _SOURCE_VALIDATED in run.state:  # a plateau that is carried on counts each validation once
            steers = run.state.pop(_SOURCE_VALIDATED) != run.step and is_scheduled
        if steers:
            run.state.pop(_LOSSES, None)
            dropping = [
                optimizer_group
                for optimizer_group in self._parts.optimizer_groups
                if optimizer_group.step_plateau(run.state, scores, self.best_tracker)
            ]
            notes += [f"{optimizer_group.column('lr')} drops" for optimizer_group in dropping]
        run.state[_VALIDATED] = run.step
        for name, step in self.best_tracker.kept(run.state).items():
            if step == run.step:
                run.keep(name)
        for split, values in rows.items():
            run.log(split, **values)
            if values:
                note = f"  ({', '.join(notes)})" if notes and split == "valid" else ""
                say(f"step {run.step}  {split}  {format_values(values)}{note}")
