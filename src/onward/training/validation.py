"""When to validate, and which checkpoint is the best. All that must survive a kill is in `run.state`."""

import math
import re
from collections.abc import Callable, Collection
from typing import Any

from onward.errors import OnwardError, suggestion
from onward.loop.intervals import parse_interval
from onward.record.progress import format_values, say
from onward.run import Run
from onward.training.evaluation import Evaluation
from onward.training.settings import EvalSettings

BEST = "best"
_VALIDATED = "validated"
_YARDSTICK = {"validation data", "eval.best", "eval.mode"}
_LOWER_IS_BETTER = re.compile(
    r"(?<![a-z])((log)?loss|err|errors?|perplexity|bits|ppl|nll|bp[bcd]|r?mse|mae|wer|cer)(?![a-z])"
)


def forget_outdated_best(run: Run, changed: Collection[str]) -> None:
    """A score on other data, or of another kind, is no record to beat."""
    if not _YARDSTICK.isdisjoint(changed):
        run.state.pop(BEST, None)
        run.state.pop(_VALIDATED, None)


class Validation:
    def __init__(self, evaluation: Evaluation, settings: EvalSettings) -> None:
        self._evaluation = evaluation
        self._every = parse_interval("eval.every", settings.every)
        self._metric = settings.best
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", settings.best).lower()
        self._mode = settings.mode or ("min" if _LOWER_IS_BETTER.search(words) else "max")

    def is_due(self, run: Run, is_last: bool) -> bool:
        is_time = is_last or self._every.is_due(run.step, run.epoch, run.batch_index)
        latest = run.state.get(_VALIDATED)
        return latest != run.step and (is_time or latest is None)

    def perform(self, run: Run, should_stop: Callable[[], bool]) -> None:
        """A validation cut short by a stop leaves no mark, so the resumed run does it first."""
        if (scores := self._evaluation.scores(should_stop)) is None:
            return
        is_best = self._is_best(scores, run.state.get(BEST))
        run.log("valid", **scores)
        run.state[_VALIDATED] = run.step
        if is_best:
            run.state[BEST] = {"step": run.step, "by": [self._mode, self._metric], "scores": scores}
            run.keep(BEST)
        note = (
            f"  ({'lowest' if self._mode == 'min' else 'highest'} {self._metric} so far)" if is_best else ""
        )
        say(f"step {run.step}  valid  {format_values(scores)}{note}")

    def _is_best(self, scores: dict[str, Any], best: dict[str, Any] | None) -> bool:
        numbers = [name for name, value in scores.items() if isinstance(value, int | float)]
        if self._metric not in numbers:
            raise OnwardError(
                f"eval.best is {self._metric}, which is no score. {suggestion(self._metric, numbers)}"
            )
        score = scores[self._metric]
        if best is None or best["by"] != [self._mode, self._metric]:
            return not math.isnan(score)
        record = best["scores"][self._metric]
        return bool(score < record if self._mode == "min" else score > record)
