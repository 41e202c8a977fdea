"""Accounts for a run's wall time over all its starts. Events carry the totals, so the last ones suffice."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Literal, get_args

from onward.metrics.history import Event, last_turn

Activity = Literal[
    "training", "validating", "sampling", "waiting for data", "saving", "starting", "redone", "down"
]
ACTIVITIES: tuple[Activity, ...] = get_args(Activity)
_USEFUL = ("training", "validating", "sampling")
_ENDINGS = ("fail", "hang", "stop", "finish", "leave")
_REPEATED_FAILURES = 3


class Account:
    """Adds up the seconds of each activity, and counts the starts that have failed."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self.failures = 0
        self.activity: Activity = "starting"
        self.since = time.monotonic()

    def switch(self, activity: Activity) -> None:
        now = time.monotonic()
        self._seconds[self.activity] += now - self.since
        self.since, self.activity = now, activity

    @contextmanager
    def of(self, activity: Activity) -> Iterator[None]:
        before = self.activity
        self.switch(activity)
        try:
            yield
        finally:
            self.switch(before)

    @property
    def seconds(self) -> dict[Activity, float]:
        return self._seconds | {self.activity: self._seconds[self.activity] + time.monotonic() - self.since}

    def fields(self) -> dict[str, Any]:
        """Give what an event carries."""
        return {
            "account": {name: round(each, 3) for name, each in self.seconds.items()},
            "failures": self.failures,
        }

    def carry_on(self, events: list[Event], step: int, last_alive: float, began: float) -> None:
        """Take over from the earlier starts, for one that goes on from `step`. The times are Unix times."""
        self._seconds["starting"] += max(0.0, time.time() - began - (time.monotonic() - self.since))
        if not (totals := latest_seconds(events, step)):
            return
        last, turn = _latest(events), last_turn(events).get("event")
        ended = _time_of(last) - last.get("write_seconds", 0)
        alive = max(ended, min(began, max(last_alive, _time_of(events[-1]))))
        is_killed = turn in ("start", "loop") and events[-1]["event"] != "leave"
        totals["redone"] += (alive - ended) * is_killed
        totals["down"] += max(0.0, began - alive) * (turn != "finish")
        self._seconds = {name: self._seconds[name] + totals[name] for name in ACTIVITIES}
        self.failures = last.get("failures", 0) + (is_killed or turn in ("fail", "hang"))


def latest_seconds(events: list[Event], step: int) -> dict[str, float]:
    """Give the seconds by activity up to the last save or stop. Empty for a run that has no account.

    Work since the checkpoint of `step` has not lasted.
    """
    if not (last := _latest(events)):
        return {}
    saves = (e for e in reversed(events) if e["event"] == "save" and e["step"] == step and "account" in e)
    kept = last if last["event"] == "finish" else next(saves, last)
    totals: dict[str, float] = {name: float(last["account"].get(name, 0)) for name in ACTIVITIES}
    for work in (*_USEFUL, "waiting for data"):
        undone = max(0.0, totals[work] - kept["account"].get(work, 0.0))
        totals[work], totals["redone"] = totals[work] - undone, totals["redone"] + undone
    return totals


def _latest(events: list[Event]) -> Event:
    """A save's event is logged late, with the account as it was when the save began."""
    accounts = (event for event in events if "account" in event and "time" in event)
    return max(accounts, key=lambda event: sum(event["account"].values()), default={})


def goodput(seconds: Mapping[str, float]) -> float | None:
    """Give the share of the wall time that went to work which has lasted."""
    return sum(seconds[name] for name in _USEFUL) / total if (total := sum(seconds.values())) else None


def uptime(seconds: Mapping[Any, float]) -> float:
    return sum(seconds.values()) - seconds.get("down", 0.0)


def repeated_failure(events: list[Event], reached: int) -> tuple[int, str] | None:
    """Give the step and the cause, if the last starts have all failed alike. `reached` is the last one's."""
    endings: list[tuple[int, str] | None] = []
    is_under_way = False
    for event in [*events, {"event": "start", "step": reached}]:
        kind, step = event["event"], event["step"]
        if kind == "start" and is_under_way:
            endings.append((event.get("reached", step), "it was killed"))
        elif kind in _ENDINGS and is_under_way:
            endings.append((step, str(event.get("reason"))) if kind in ("fail", "hang") else None)
        is_under_way = kind in ("start", "loop") or (is_under_way and kind not in _ENDINGS)
    last = endings[-_REPEATED_FAILURES:]
    steps = {each and each[0] for each in last}
    return last[-1] if len(last) == _REPEATED_FAILURES and len(steps) == 1 else None


def _time_of(event: Event) -> float:
    return datetime.fromisoformat(event["time"]).timestamp() if "time" in event else 0.0
