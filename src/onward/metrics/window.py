"""Averages logged values into a row: a weighted mean within each step, then a plain mean of the steps."""

import math
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple


class Latest(NamedTuple):
    """A number that is reported as it last was instead of being averaged, such as the learning rate."""

    value: float


class IfFinite(NamedTuple):
    """A number that counts only if it is finite. On a GPU, finding that out at once would cost a sync."""

    value: Any

    def item(self) -> float:
        return float(self.value)


def fetched(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


class Entry(NamedTuple):
    """One value that a slice has logged."""

    step: int
    place: tuple[int, int]  # (pass, slice), which fixes the order of every sum
    weight: float
    name: str
    value: Any


class Window:
    """Collects the values that were logged since the last row, and averages them in a fixed order."""

    def __init__(self, totals: dict[str, list[Any]] | None = None) -> None:
        self.entries: list[Entry] = []
        self._totals = {name: list(total) for name, total in (totals or {}).items()}

    def totals(self) -> dict[str, list[Any]]:
        """Return [sum, steps] or [latest value, 0] for each name. Values on a GPU are fetched only here."""
        self.entries.sort(key=itemgetter(0, 1))
        for _, entries in groupby(self.entries, key=itemgetter(0)):
            by_name: dict[str, list[Entry]] = {}
            for entry in entries:
                by_name.setdefault(entry.name, []).append(entry)
            for name, logged in by_name.items():
                self._add(name, logged)
        self.entries.clear()
        return {name: list(total) for name, total in self._totals.items()}

    def take_means(self) -> dict[str, Any]:
        means = {
            name: total / steps if steps > 1 else total for name, (total, steps) in self.totals().items()
        }
        self._totals.clear()
        return means

    def _add(self, name: str, logged: list[Entry]) -> None:
        if len(logged) == 1 and type(only := logged[0].value) in (float, Latest):  # the usual case
            total, steps = self._totals.get(name, (0, 0))
            self._totals[name] = (
                [only.value, 0] if type(only) is Latest else [total + only if steps else only, steps + 1]
            )
            return
        values = [fetched(entry.value) for entry in logged]
        if isinstance(logged[0].value, IfFinite) and not math.isfinite(values[0]):
            return
        if not all(isinstance(value, int | float) for value in values):
            latest = values[-1]
            if all(type(value) is list for value in values):  # each slice's example ids, say
                latest = [item for value in values for item in value]
            self._totals[name] = [latest.value if isinstance(latest, Latest) else latest, 0]
            return
        mean = values[0]
        if any(value != mean for value in values):  # the mean of equal values could be rounded to another
            # Not sum(), whose rounding changed in Python 3.12.
            weighted = weights = 0.0
            for entry, value in zip(logged, values, strict=True):
                weighted += entry.weight * value
                weights += entry.weight
            mean = weighted / weights
        total, steps = self._totals.get(name, (0, 0))
        self._totals[name] = [total + mean if steps else mean, steps + 1]
