"""Where the time of one start goes, and how much it gets through."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Timing:
    def __init__(self, seen: dict[str, int]) -> None:
        """`seen` are the examples and tokens of earlier starts."""
        self._first = seen
        self._began = time.monotonic()
        self._seconds = dict.fromkeys(("validating", "sampling"), 0.0)

    @contextmanager
    def of(self, activity: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._seconds[activity] += time.monotonic() - began

    def report(self, seen: dict[str, int], saving: float) -> dict[str, Any]:
        others = self._seconds | {"saving": saving}
        training = max(1e-9, time.monotonic() - self._began - sum(others.values()))
        done = Counter(seen)
        done.subtract(self._first)
        seconds = {name: round(value, 3) for name, value in ({"training": training} | others).items()}
        return (
            seen
            | {f"{name}_per_second": round(done[name] / training, 2) for name in seen}
            | {"seconds": seconds}
        )
