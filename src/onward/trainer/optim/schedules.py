"""Computes the learning rate as a function of the step, so there is no scheduler to save.

Only `plateau` has a state, which lives in `run.state`.
"""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from onward.errors import OnwardError
from onward.trainer.config.setting_types import Listed, Section, Share, Whole, Word, checked_by, not_a_bool

_DEFAULT_TIMESCALE = 10_000
_LEAST_GAIN = 1e-4  # as a share of the best score


class Stretch(NamedTuple):
    """A length as the user gave it: an amount and its unit."""

    amount: float
    unit: str  # "step", "share" (of the run), "epoch" or "example"


def parse_stretch(name: str, value: float | str) -> Stretch:
    text = re.sub(r"(?<=[0-9])_(?=[0-9])", "", str(value).strip().lower())
    match = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e[+-]?[0-9]{1,2})?) *(%|(step|epoch|example)s?|)", text)
    if not match or float(match[1]) > (100 if match[2] == "%" else 2**62):
        raise OnwardError(
            f"{name} is {value!r}. Give steps (100), a share of the run (0.1 or 10%), epochs (2epochs) or "
            "examples (50000examples)."
        )
    amount = float(match[1])
    if match[2] == "%":
        return Stretch(amount / 100, "share")
    return Stretch(amount, match[3] or ("share" if 0 < amount < 1 else "step"))


Length = Annotated[float | str, BeforeValidator(not_a_bool)]
Name = Literal["constant", "linear", "cosine", "inverse_sqrt", "step", "wsd", "plateau"]
READERS = {
    "floor": ("linear", "cosine", "inverse_sqrt", "step", "wsd", "plateau"),
    "decay": ("wsd",),
    "factor": ("step", "plateau"),
    "patience": ("plateau",),
    "metric": ("plateau",),
}
"""The settings that some schedules ignore, each with those that read it."""


class ScheduleSettings(Section):
    """`schedule.*`: how the learning rate changes over the run."""

    name: Annotated[Name, Word] = "constant"
    """`linear`, `cosine`, `inverse_sqrt`, `wsd`, `step` or `plateau`: see [the
    schedule](trainer.md#optimizers-and-schedules)."""
    warmup: Annotated[Length, checked_by(parse_stretch, "schedule.warmup")] = 0.0
    """The warm-up's length: steps (`100`), a share of the run (`0.1`, `10%`), `2epochs` or
    `50000examples`."""
    floor: Share = 0.0
    """The share of the peak that the rate never falls below, after the warm-up."""
    decay: Annotated[Length, checked_by(parse_stretch, "schedule.decay")] = 0.1
    """The length of `wsd`'s last part."""
    every: Annotated[Length, checked_by(parse_stretch, "schedule.every")] | None = None
    """The length between the drops of `step`."""
    at: Annotated[list[Annotated[Length, checked_by(parse_stretch, "schedule.at")]], Listed] = []
    """Further lengths at which `step` drops."""
    factor: Annotated[Share, Field(gt=0)] = 0.1
    """What a drop of `step` or `plateau` multiplies the rate by."""
    patience: Whole = 10
    """How many validations without improvement `plateau` allows before a drop."""
    metric: str | None = None
    """The score that `plateau` watches, by default the one that picks the best."""

    @model_validator(mode="after")
    def _same_spelling_for_the_same_length(self) -> Self:
        for name in ("warmup", "decay"):
            if name in self.model_fields_set and re.fullmatch(r"[0-9.e+-]+", str(getattr(self, name))):
                setattr(self, name, float(getattr(self, name)))
        return self

    @property
    def depends_on_length(self) -> bool:
        lengths = [self.warmup, *([self.every or 0, *self.at] if self.name == "step" else ())]
        has_shares = any(parse_stretch("", length).unit == "share" for length in lengths)
        return has_shares or self.name in ("linear", "cosine", "wsd")


class Span(NamedTuple):
    """A length in steps. One given in epochs or examples is counted in examples, whatever the batch size."""

    steps: int
    examples: int = 0

    def times_in(self, step: int, examples: int) -> float:
        return examples / self.examples if self.examples else step / self.steps if self.steps else math.inf


class Schedule:
    """Gives the factor on the peak learning rate at each step."""

    def __init__(self, settings: ScheduleSettings, total: int, measure: Callable[[Stretch], Span]) -> None:
        """Resolve the settings' lengths. `measure` does so for those in epochs or examples."""

        def span(length: float | str) -> Span:
            stretch = parse_stretch("", length)
            if stretch.unit in ("epoch", "example"):
                return measure(stretch)
            return Span(math.ceil(round(stretch.amount * (total if stretch.unit == "share" else 1), 6)))

        self._settings = settings
        self._total = total
        self._warmup = span(settings.warmup)
        self._decay_from = self._warmup.steps
        if settings.name == "wsd":
            self._decay_from = max(self._decay_from, total - span(settings.decay).steps)
        self._every = span(settings.every or 0)
        self._at = [span(length) for length in settings.at]
        if (settings.name == "step") != bool(self._every.steps or self._at):
            raise OnwardError(
                "schedule.name=step goes with schedule.every or schedule.at. Set both or neither."
            )

    def factor(self, step: int, plateaus: int = 0, examples: int = 0) -> float:
        """Return the factor for the step after `step` finished ones, which saw `examples`."""
        settings, floor = self._settings, self._settings.floor
        warm = min(1.0, self._warmup.times_in(step, examples))
        progress = min(1.0, max(0, step - self._decay_from) / max(1, self._total - self._decay_from))
        match settings.name:
            case "constant":
                return warm
            case "linear":
                return warm * (floor + (1 - floor) * (1 - progress))
            case "cosine" | "wsd":
                return warm * (floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2)
            case "inverse_sqrt":
                timescale, since = self._warmup.steps or _DEFAULT_TIMESCALE, max(0, step - self._warmup.steps)
                return warm * max(floor, math.sqrt(timescale / (timescale + since)))
            case "step":
                drops = int(self._every.times_in(step, examples)) if self._every.steps else 0
                drops += sum(at.times_in(step, examples) >= 1 for at in self._at)
                return warm * max(floor, settings.factor**drops)
            case "plateau":
                return warm * max(floor, settings.factor**plateaus)


def watch_for_plateau(state: dict[str, Any], score: float, mode: str, patience: int) -> bool:
    """Record a score, and tell whether the learning rate is now to drop.

    It drops after more than `patience` validations in a row with no real gain.
    """
    best, sign = state.get("best", math.inf if mode == "min" else -math.inf), 1 if mode == "min" else -1
    if sign * (best - score) > (_LEAST_GAIN * abs(best) if math.isfinite(best) else 0):
        state.update(best=score, waited=0)
        return False
    state["waited"] = state.get("waited", 0) + 1
    if state["waited"] <= patience:
        return False
    state.update(waited=0, drops=state.get("drops", 0) + 1)
    return True
