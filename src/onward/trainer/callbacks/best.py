"""Which checkpoints are the best, and how long since. All of it lives in `run.state`."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from onward.checkpoint.identity import VALIDATION_CONTENTS
from onward.errors import OnwardError, suggestion
from onward.trainer.config.settings import Settings

BEST = "best"
TRAIN_LOSS = "train_loss"
_RECORDS, _PATIENCE = "records", "patience"
_LOWER_IS_BETTER = re.compile(
    r"(?<![a-z])((log)?loss|err|errors?|perplexity|bits|ppl|nll|bp[bcd]|r?mse|mae|wer|cer)(?![a-z])"
)


def ranked_name(name: str, place: int) -> str:
    """What the checkpoint in a place, counted from 1, is kept as."""
    return f"{name}-{place}" if place > 1 else name


class Monitor(NamedTuple):
    """A score, and whether its "min" or its "max" is the best."""

    metric: str
    mode: str

    @classmethod
    def of(cls, metric: str, mode: str | None = None) -> "Monitor":
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", metric).lower()
        return cls(metric, mode or ("min" if _LOWER_IS_BETTER.search(words) else "max"))

    def __str__(self) -> str:
        return f"{'lowest' if self.mode == 'min' else 'highest'} {self.metric}"

    def score(self, scores: Mapping[str, Any]) -> float:
        """NaN where there is none yet, which is no record."""
        numbers = [name for name, value in scores.items() if isinstance(value, int | float)]
        if self.metric == TRAIN_LOSS and TRAIN_LOSS not in scores:
            return math.nan
        if self.metric not in numbers:
            cure = suggestion(self.metric, [*numbers, TRAIN_LOSS])
            raise OnwardError(f"eval.best or a schedule names {self.metric}, which is no score. {cure}")
        return float(scores[self.metric])


class BestTracker:
    """Ranks the validated steps by each monitor, and counts the validations since the last record."""

    def __init__(self, settings: Settings) -> None:
        best = settings.eval.best
        modes: Mapping[str, Any] = (
            best if isinstance(best, dict) else dict.fromkeys([best] if isinstance(best, str) else best)
        )
        first, *others = modes
        self.monitors = {BEST: Monitor.of(first, modes[first] or settings.eval.mode)}
        """By the name that their best checkpoint is kept under."""
        named: list[tuple[str, Monitor | str]] = [
            (re.sub(r"[^A-Za-z0-9_.]+", "_", metric), Monitor.of(metric, modes[metric])) for metric in others
        ]
        named += [(name, own.best) for name, own in settings.models.items() if own.best]
        for name, by in named:
            is_a_place = name.isdecimal() and 1 < int(name) <= settings.eval.top
            if f"{BEST}-{name}" in self.monitors or is_a_place:
                raise OnwardError(
                    f"Two checkpoints would be kept as {BEST}-{name}. Rename the score or the model."
                )
            self.monitors[f"{BEST}-{name}"] = self.monitor(by) if isinstance(by, str) else by
        self._top = settings.eval.top

    @property
    def first(self) -> Monitor:
        return self.monitors[BEST]

    def monitor(self, metric: str) -> Monitor:
        return next((m for m in self.monitors.values() if m.metric == metric), None) or Monitor.of(metric)

    def enter(self, state: dict[Any, Any], step: int, scores: dict[str, Any]) -> list[Monitor]:
        """Those by which this is now the best. The earlier one wins a tie."""
        won = []
        for name, monitor in self.monitors.items():
            if math.isnan(monitor.score(scores)):
                continue
            sign = 1 if monitor.mode == "min" else -1
            entries = [entry for entry in self._ranking(state, name) if entry["step"] != step]
            entries.append({"step": step, "scores": dict(scores)})
            entries.sort(key=lambda entry: sign * entry["scores"][monitor.metric])
            state.setdefault(_RECORDS, {})[str(monitor)] = entries[: self._top]
            won += [monitor] * (entries[0]["step"] == step)
        return list(dict.fromkeys(won))

    def wait(self, state: dict[Any, Any], scores: Mapping[str, Any]) -> None:
        """Count a validation towards early stopping."""
        score = self.first.score(scores) * (1 if self.first.mode == "min" else -1)
        lowest, waited = state.get(_PATIENCE, (None, 0))
        if lowest is not None or not math.isnan(score):
            state[_PATIENCE] = (score, 0) if lowest is None or score < lowest else (lowest, waited + 1)

    def best(self, state: Mapping[Any, Any]) -> dict[str, Any] | None:
        return next(iter(self._ranking(state, BEST)), None)

    def waited(self, state: Mapping[Any, Any]) -> int:
        """Count the validations since the last record."""
        return int(state.get(_PATIENCE, (None, 0))[1])

    def kept(self, state: Mapping[Any, Any]) -> dict[str, int]:
        return {
            ranked_name(name, place): entry["step"]
            for name in self.monitors
            for place, entry in enumerate(self._ranking(state, name), start=1)
        }

    def forget_outdated(self, state: dict[Any, Any], changed: Collection[str]) -> bool:
        """A score on other data is no record to beat. Returns whether the model must be scored afresh."""
        records, wanted = state.get(_RECORDS, {}), set(map(str, self.monitors.values()))
        is_other_data = "validation data" in changed or VALIDATION_CONTENTS in changed
        for key in [key for key in records if key not in wanted or is_other_data]:
            del records[key]
        if is_outdated := is_other_data or not {"eval.best", "eval.mode"}.isdisjoint(changed):
            state.pop(_PATIENCE, None)
        return is_outdated

    def forget_all_but(self, state: dict[Any, Any], steps: Collection[int]) -> None:
        for entries in state.get(_RECORDS, {}).values():
            entries[:] = [entry for entry in entries if entry["step"] in steps]

    def _ranking(self, state: Mapping[Any, Any], name: str) -> list[dict[str, Any]]:
        return list(state.get(_RECORDS, {}).get(str(self.monitors[name]), ()))[: self._top]
