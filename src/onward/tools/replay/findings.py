"""What a replay has found, and how it is printed."""

import math
from dataclasses import dataclass, field

from onward.metrics.progress import aligned, printable

_LONGEST_TEXT = 160
_MOST_STEPS = 20


@dataclass
class Example:
    """One example of the replayed step."""

    number: int
    """In the data set, from 0. In a stream, within the epoch."""
    loss: float | None
    """None where the task cannot compute it for one example alone."""
    description: str


@dataclass
class Row:
    """A row of the log: the mean loss of the steps from `first` to `step`."""

    first: int
    step: int
    logged: float
    recomputed: float

    @property
    def is_equal(self) -> bool:
        return repr(self.logged) == repr(self.recomputed)  # by repr, for NaN


@dataclass
class Findings:
    """What a replay has found out about a step."""

    step: int
    checkpoint: int | None
    """None where the run was computed from its start."""
    loss: float | None = None
    """None for a step of `skip_steps`."""
    row: Row | None = None
    """The row that holds the step, or else the last before it."""
    losses: dict[int, float] = field(default_factory=dict)
    """Of the recomputed steps that share the step's row."""
    examples: list[Example] = field(default_factory=list)
    gradient_norms: dict[str, float] = field(default_factory=dict)
    inexact: list[str] = field(default_factory=list)

    @property
    def confirmed(self) -> bool | None:
        return self.row.is_equal if self.row else None

    def __str__(self) -> str:
        gradients = gradient_table("Gradient norms, before clipping:", self.gradient_norms)
        parts = [self._summary(), self._neighbours(), self._examples(), gradients]
        return "\n\n".join(filter(None, parts))

    def _summary(self) -> str:
        origin = "the start" if self.checkpoint is None else f"checkpoint {self.checkpoint}"
        outcome = "skipped by skip_steps" if self.loss is None else f"loss {self.loss:.6g}"
        lines = [f"Step {self.step}, recomputed from {origin}: {outcome}"]
        if (row := self.row) is None:
            return f"{lines[0]}\nThe log has no loss to compare it with."
        which = f"step {row.step}" if row.first == row.step else f"steps {row.first} to {row.step}"
        if row.is_equal:
            return f"{lines[0]}\nConfirmed: the logged loss of {which}, {row.logged!r}, came out the same."
        lines.append(f"NOT CONFIRMED: the log has {row.logged!r} for {which}, the replay {row.recomputed!r}.")
        causes = self.inexact or ["the task's code or data has changed, or it fails `onward drill`"]
        return "\n".join([*lines, *(f"A likely cause: {printable(cause)}." for cause in causes)])

    def _neighbours(self) -> str:
        if len(self.losses) < 2:
            return ""
        ranked = sorted(self.losses, key=lambda step: _rank(self.losses[step]))
        rows = [(str(step), f"{self.losses[step]:.6g}") for step in sorted(ranked[:_MOST_STEPS])]
        highest = ranked[0]
        hint = "" if highest == self.step else f" To look at it, give --step {highest}."
        heading = f"Of the steps in that row of the log, {highest} has the highest loss.{hint}"
        return f"{heading}\n{aligned([('step', 'loss'), *rows], '  ')}"

    def _examples(self) -> str:
        rows = [
            ("-" if each.loss is None else f"{each.loss:.6g}", str(each.number), cut(each.description))
            for each in sorted(self.examples, key=lambda each: _rank(each.loss or 0.0))
        ]
        heading = "Its examples, each scored alone in eval mode, with the weights before the step:"
        return f"{heading}\n{aligned([('loss', 'example', ''), *rows], '  ')}"


def gradient_table(heading: str, norms: dict[str, float]) -> str:
    rows = [(f"{norm:.6g}", layer) for layer, norm in norms.items()]
    total = (f"{math.hypot(*norms.values()):.6g}", "(all)")
    return f"{heading}\n{aligned([('norm', 'layer'), *rows, total], '  ')}" if rows else ""


def _rank(loss: float) -> float:
    """The highest first, and NaN before that."""
    return -math.inf if math.isnan(loss) else -loss


def cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."
