"""Parses intervals and durations: `100` steps, `"1epoch"`, `"10min"`, `"3h50m"`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from onward.errors import OnwardError

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = r"([0-9]+(?:\.[0-9]+)?) *(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?) *"


class Interval(NamedTuple):
    """How often something is due: in steps, epochs or seconds. Exactly one of the three is set."""

    steps: int = 0
    epochs: int = 0
    seconds: float = 0.0

    def is_due(self, step: int, epoch: int, batch_index: int) -> bool:
        """Tell for steps or epochs. A time is never due by these."""
        if self.steps:
            return step % self.steps == 0
        return bool(self.epochs) and batch_index == 0 and epoch % self.epochs == 0

    def __str__(self) -> str:
        count, unit = (self.steps, "step") if self.steps else (self.epochs, "epoch")
        return f"{count} {unit}{'s' * (count > 1)}" if count else f"{self.seconds:g} s"


def parse_interval(name: str, value: int | float | str, *, may_be_time: bool = False) -> Interval:
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip().lower()
    if (match := re.fullmatch(r"([0-9]{1,18}) *(steps?|epochs?|)", text)) and int(match[1]):
        return Interval(epochs=int(match[1])) if match[2].startswith("epoch") else Interval(int(match[1]))
    if seconds := _seconds(text):
        if may_be_time:
            return Interval(seconds=seconds)
        raise OnwardError(
            f"{name} cannot be a time, or the result would depend on the clock. Give steps or epochs."
        )
    forms = (
        "steps (100), epochs (1epoch) or a time (10min)" if may_be_time else "steps (100) or epochs (1epoch)"
    )
    raise OnwardError(f"{name} is {value!r}. Give {forms}.")


class Moments(NamedTuple):
    """When something is due: at an interval, at listed steps and epochs, or both."""

    every: Interval | None
    at: list[Interval]

    @classmethod
    def of(cls, every: int | str | None, at: Iterable[int | str] = ()) -> "Moments":
        return cls(
            None if every is None else parse_interval("", every), [parse_interval("", each) for each in at]
        )

    def include(self, step: int, epoch: int, batch_index: int) -> bool:
        is_listed = any(
            step == at.steps if at.steps else (epoch, batch_index) == (at.epochs, 0) for at in self.at
        )
        return is_listed or bool(self.every and self.every.is_due(step, epoch, batch_index))


def parse_duration(name: str, value: str) -> float:
    if seconds := _seconds(str(value).strip().lower()):
        return seconds
    raise OnwardError(f"{name} is {value!r}. Give a time with its units, such as 3h50m, 45min or 90s.")


def _seconds(text: str) -> float:
    if clock := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+):([0-5][0-9]):([0-5][0-9])", text):  # as SLURM writes it
        return sum(
            float(part or 0) * unit for part, unit in zip(clock.groups(), _SECONDS.values(), strict=True)
        )
    if not re.fullmatch(f"(?:{_AMOUNT})+", text):
        return 0.0
    return sum(float(amount) * _SECONDS[unit[0]] for amount, unit in re.findall(_AMOUNT, text))
