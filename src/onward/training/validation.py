"""When to validate, and what follows from the scores. All that must survive a kill is in `run.state`."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import Any

from onward.data.order import Order
from onward.data.streams import is_stream
from onward.errors import OnwardError
from onward.loop.intervals import Moments
from onward.parallel.group import Group
from onward.record.progress import format_values, say
from onward.run import Run
from onward.training.assembly import Assembly
from onward.training.evaluation import Evaluation
from onward.training.learners import Learner, carried_plateaus, forget_plateau_records
from onward.training.records import TRAIN_LOSS, Records
from onward.training.settings import Settings

_VALIDATED, _LOSSES = "validated", "losses_since_validation"
_SOURCE_VALIDATED = "source_validated"


def carried_validation_state(
    source: Mapping[Any, Any], learners: list[Learner], is_comparable: bool
) -> dict[Any, Any]:
    """From another run's state. Its best checkpoints stay there, so records and patience start anew."""
    state = carried_plateaus(source, learners)
    if not is_comparable:
        forget_plateau_records(state)
    elif state:
        state[_SOURCE_VALIDATED] = source.get(_VALIDATED)
        state |= {_LOSSES: source[_LOSSES]} if _LOSSES in source else {}
    return state


class Validation:
    def __init__(self, group: Group, parts: Assembly, settings: Settings) -> None:
        self._parts = parts
        self._moments = Moments.of(settings.eval.every, settings.eval.at)
        self.records = Records(settings)
        watched = [learner.watched_metric(self.records) for learner in parts.learners]
        metrics = [yardstick.metric for yardstick in self.records.yardsticks.values()]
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
        if self.records.forget_outdated(run.state, changed):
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
        notes = [f"{yardstick} so far" for yardstick in self.records.enter(run.state, run.step, scores)]
        # One that is due only because the run ends must not steer it, in case it is made longer.
        is_scheduled = self._moments.include(run.step, run.epoch, run.batch_index)
        steers = is_scheduled or _VALIDATED not in run.state
        if steers:
            self.records.wait(run.state, scores)
        if _SOURCE_VALIDATED in run.state:  # a plateau that is carried on counts each validation once
            steers = run.state.pop(_SOURCE_VALIDATED) != run.step and is_scheduled
        if steers:
            run.state.pop(_LOSSES, None)
            dropping = [
                learner for learner in self._parts.learners if learner.hear(run.state, scores, self.records)
            ]
            notes += [f"{learner.column('lr')} drops" for learner in dropping]
        run.state[_VALIDATED] = run.step
        for name, step in self.records.kept(run.state).items():
            if step == run.step:
                run.keep(name)
        for split, values in rows.items():
            run.log(split, **values)
            if values:
                note = f"  ({', '.join(notes)})" if notes and split == "valid" else ""
                say(f"step {run.step}  {split}  {format_values(values)}{note}")
