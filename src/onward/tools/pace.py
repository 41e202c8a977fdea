"""Estimates from a run's events: how long a step takes, and where the run ends."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from onward.checkpoint.manifest import Manifest
from onward.metrics.history import Event
from onward.storage.lease import Lease


class _Timestamp(NamedTuple):
    """A time at which the run is known to have been at a step."""

    time: float
    step: int


def last_step_of(length: Any, newest: Manifest | None) -> int | None:
    """Estimate the run's last step from run.json's `length`, taking future epochs to be like past ones."""
    steps, epochs = (length.get(unit) if isinstance(length, dict) else None for unit in ("steps", "epochs"))
    ends = [steps] if isinstance(steps, int) else []
    if isinstance(epochs, int) and newest and (done := newest.progress.epoch):
        first = max(newest.progress.loop_ends, default=0)
        ends.append(first + round((newest.step - newest.progress.batch_index - first) / done * epochs))
    return min(ends, default=None)


def seconds_a_step(events: list[Event], live: Lease | None = None) -> float | None:
    """Estimate a step's time, with validations and saves, from the latest start that made progress."""
    starts = [list(_timestamps(start)) for start in _by_start(events)]
    if live and starts and starts[-1] and live["renewed"] > starts[-1][0].time:
        starts[-1].append(_Timestamp(live["renewed"], live["step"]))
    for seen in filter(None, reversed(starts)):
        first, furthest = seen[0], max(seen, key=lambda each: (each.step, each.time))
        if furthest.step > first.step:
            return (furthest.time - first.time) / (furthest.step - first.step)
    return None


def _by_start(events: list[Event]) -> list[list[Event]]:
    starts: list[list[Event]] = [[]]
    for event in events:
        if event["event"] == "fork":  # earlier events are the source run's
            starts = [[]]
        elif event["event"] == "start":
            starts.append([event])
        else:
            starts[-1].append(event)
    return [start for start in starts if start]


def _timestamps(start: list[Event]) -> Iterator[_Timestamp]:
    """Yield a start's timestamps, not always in order: a save is logged only once it is written."""
    for event in start:
        if "time" in event:
            logged = datetime.fromisoformat(event["time"]).timestamp()
            yield _Timestamp(logged - event.get("write_seconds", 0), event["step"])
