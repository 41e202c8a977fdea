"""Chooses the time between saves, where the user has not.

With a failure every T seconds and saves that cost C, the least time is lost at an interval of sqrt(2 C T)
(Young, 1974; Daly, 2006).
"""

import math
from typing import NamedTuple

from onward.metrics.history import Event

SHORTEST_SECONDS = 5.0
_LONGEST_SECONDS = 1800.0
_USUAL_LIFE = 3 * 3600.0
_YOUTH = 5  # a run that has not failed yet is expected to last so many times its age
_BYTES_A_SECOND, _MOST_FOR_WEAR = 12.5e6, 600.0  # about a terabyte a day
_IN_A_BUCKET = 60.0


class SaveCost(NamedTuple):
    """Describes the latest save."""

    seconds: float = 0.0
    """That training has lost to it."""
    write_seconds: float = 0.0
    bytes: int = 0
    """That each process has written."""


def latest_cost(events: list[Event]) -> SaveCost:
    save = next((event for event in reversed(events) if event["event"] == "save"), {})
    share = save.get("bytes", 0) // (save.get("writers") or 1)
    return SaveCost(save.get("cost_seconds", 0.0), save.get("write_seconds", 0.0), share)


def choose_interval(cost: SaveCost, uptime: float, failures: int, is_local: bool) -> tuple[float, str]:
    """Give the interval in seconds, and the reason for it."""
    life = uptime / failures if failures else max(uptime, min(_USUAL_LIFE, _YOUTH * uptime))
    history = f"{failures} failure{'s' * (failures > 1)} in {_spelt(uptime)}" if failures else ""
    history = history or f"with none so far, a failure is expected in {_spelt(life)}"
    best = math.sqrt(2 * cost.seconds * life)
    # To spare a disk or a bill, at most a twentieth of the time is given up.
    spare = life / 10
    bounds = {
        f"a save costs {cost.seconds:.2g} s; {history}": min(best, _LONGEST_SECONDS),
        "the shortest that is chosen": SHORTEST_SECONDS,
        f"a write takes {_spelt(cost.write_seconds)}": 2 * cost.write_seconds,
        "to spare the disk": min(cost.bytes / _BYTES_A_SECOND, _MOST_FOR_WEAR, spare),
        "to limit the requests to the bucket": min(_IN_A_BUCKET, spare) * (not is_local),
    }
    reason = max(bounds, key=bounds.__getitem__)
    return bounds[reason], reason


def _spelt(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 5400 else ("min", 60) if seconds >= 90 else ("s", 1)
    return f"{seconds / size:.{int(seconds < 10 * size)}f} {unit}"
