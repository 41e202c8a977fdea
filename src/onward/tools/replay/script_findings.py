"""What the replay of a user's own loop has found, and how it is printed."""

from dataclasses import dataclass, field
from typing import Any

from onward.metrics.progress import aligned, printable
from onward.tools.replay.findings import cut, gradient_table

_MOST_VALUES = 20


@dataclass
class Compared:
    """One value of a row of the log."""

    step: int
    split: str
    name: str
    logged: Any
    recomputed: Any

    @property
    def is_equal(self) -> bool:
        return repr(self.logged) == repr(self.recomputed)  # by repr, for the sign of a zero


@dataclass
class ScriptFindings:
    """What a replay has found out about a step of the user's own loop."""

    step: int
    checkpoint: int | None
    """None where the run was computed from its start."""
    logged: list[dict[str, Any]] = field(default_factory=list)
    """The split, slice and values of each `run.log` in the step."""
    compared: list[Compared] = field(default_factory=list)
    examples: list[dict[str, Any]] = field(default_factory=list)
    """The slice, number and description of each."""
    gradient_norms: dict[str, float] = field(default_factory=dict)
    inexact: list[str] = field(default_factory=list)
    failure: str | None = None
    """The end of the script's output, if an exception has ended its loop."""

    @property
    def confirmed(self) -> bool | None:
        return all(each.is_equal for each in self.compared) if self.compared else None

    def __str__(self) -> str:
        origin = "the start" if self.checkpoint is None else f"checkpoint {self.checkpoint}"
        gradients = gradient_table("Gradient norms, as the optimizer got them:", self.gradient_norms)
        parts = [
            f"Step {self.step}, recomputed from {origin}.\n{self._verdict()}",
            self._logged(),
            self._examples(),
            gradients or "No optimizer took a step in it, so there are no gradient norms.",
            "" if self.failure is None else f"An exception then ended the loop:\n{self.failure}",
        ]
        return "\n\n".join(filter(None, parts))

    def _verdict(self) -> str:
        if not self.compared:
            return "The log has no row to compare it with."
        rows = [
            (str(each.step), f"{each.split}/{each.name}", cut(repr(each.logged)), cut(repr(each.recomputed)))
            for each in self.compared
            if self.confirmed or not each.is_equal
        ]
        table = aligned([("row", "value", "log", "replay"), *rows[:_MOST_VALUES]], "  ")
        if self.confirmed:
            return f"Confirmed: the log's values came out the same, bit for bit.\n{table}"
        causes = self.inexact or ["the value is a timing, the script has changed, or it fails `onward drill`"]
        hints = (f"A likely cause: {printable(cause)}." for cause in causes)
        return "\n".join(["NOT CONFIRMED: these values differ from the log's.", table, *hints])

    def _logged(self) -> str:
        rows = [
            (each["slice"], f"{each['split']}/{name}", cut(repr(value)))
            for each in self.logged
            for name, value in each["values"].items()
        ]
        return _by_slice("Logged in the step:", ("name", "value"), rows)

    def _examples(self) -> str:
        rows = [(each["slice"], str(each["number"]), cut(each["description"])) for each in self.examples]
        if not any(description for _, _, description in rows):
            numbers: dict[int, list[str]] = {}
            for index, number, _ in rows:
                numbers.setdefault(index, []).append(number)
            rows = [(index, " ".join(each), "") for index, each in numbers.items()]
        return _by_slice("Its examples:", ("number", ""), rows)


def _by_slice(heading: str, columns: tuple[str, str], rows: list[tuple[Any, str, str]]) -> str:
    """Make a table, whose first column is left out if there is only one slice."""
    cells = [("slice", *columns), *(("-" if index is None else str(index), *rest) for index, *rest in rows)]
    first = 0 if any(index for index, _, _ in rows) else 1
    return f"{heading}\n{aligned([row[first:] for row in cells], '  ')}" if rows else ""
