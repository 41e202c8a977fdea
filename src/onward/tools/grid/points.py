"""Describes a checked grid to the process that starts its points, which loads no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass
class Point:
    """One run of a grid."""

    what: str
    overrides: Sequence[str]
    swept: dict[str, Any]
    name: str = ""
    dir: str = ""
    step: int | None = None
    """That of its newest checkpoint."""
    is_done: bool = False


class Plan(NamedTuple):
    """The points in the order of training, and what they share."""

    points: list[Point]
    requeue: bool
    set_up_seconds: float
    """The longest that building a point's data and model has taken."""
