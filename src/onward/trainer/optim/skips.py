"""Parses `skip_steps`: steps whose batch is not trained on. They count, so later steps keep their data."""

import re
from collections.abc import Iterable

from onward.errors import OnwardError


def parse_steps(name: str, value: int | str) -> list[range]:
    """Parse a step, a range such as 120-125 with both ends, or several with commas between."""
    spans = []
    for part in str(value).split(","):
        match = re.fullmatch(r" *([0-9]{1,18}) *(?:- *([0-9]{1,18}) *)?", part)
        spans.append(range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0))
        if not spans[-1] or not spans[-1].start:
            raise OnwardError(f"{name} has {value!r}. Give steps from 1 on, such as 117 or [117,120-125].")
    return spans


class Skips:
    """The set of steps that `skip_steps` names."""

    def __init__(self, values: Iterable[int | str]) -> None:
        self.spans = [span for value in values for span in parse_steps("skip_steps", value)]

    def __contains__(self, step: int) -> bool:
        return any(step in span for span in self.spans)

    def first_beyond(self, other: "Skips") -> int | None:
        """Return the first step that this skips and the other does not."""
        edges = [span.start for span in self.spans] + [span.stop for span in other.spans]
        return min((step for step in edges if step in self and step not in other), default=None)
