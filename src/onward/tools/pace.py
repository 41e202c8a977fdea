"""Estimates from a run's events: how long a step takes, where the run ends, and where its time went."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from onward.checkpoint.manifest import Manifest
from onward.metrics.history import Event
from onward.storage.lease import Lease

ACTIVITIES = ("training", "validating", "sampling", "saving", "lost to kills")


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


def seconds_by_activity(events: list[Event]) -> dict[str, float]:
    """Add up where the run's time went. What kills lost is the steps that were redone, at the run's pace."""
    seconds: Counter[str] = Counter()
    steps = redone = 0
    for start in _by_start(events):
        if spent := _seconds_of(start):
            seconds.update(spent)
            steps += max(event["step"] for event in start) - start[0]["step"]
            redone += max(0, start[0].get("reached", 0) - start[0]["step"])
    lost = redone * seconds.total() / steps if steps else 0.0
    return {activity: float(seconds[activity]) for activity in ACTIVITIES[:-1]} | {ACTIVITIES[-1]: lost}


def _seconds_of(start: list[Event]) -> dict[str, float]:
    if timings := [event for event in start if event["event"] == "timing" and "seconds" in event]:
        return dict(timings[-1]["seconds"])
    # A loop of the user's own logs no timings, only its saves.
    seen, saving = list(_timestamps(start)), sum(event.get("stall_seconds", 0) for event in start)
    if not seen:
        return {}
    # Once it has arrived at its last step, the loop only waits for the writer.
    first, arrival = seen[0], max(seen, key=lambda each: (each.step, -each.time))
    return {"training": max(0.0, arrival.time - first.time - saving), "saving": saving}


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
