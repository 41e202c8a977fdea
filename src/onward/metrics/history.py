"""Reads a run's events, and finds its settings at an earlier step. `config.yaml` holds only the latest."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from onward.metrics.jsonl import EVENTS, read_rows
from onward.redaction import redacted
from onward.storage.folder import Folder

Event = dict[str, Any]
_MOST_SECONDS = 1e10


def _is_step(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_duration(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < _MOST_SECONDS


def _is_time(value: Any) -> bool:
    try:
        return _is_duration(datetime.fromisoformat(value).timestamp())
    except (TypeError, ValueError, OverflowError, OSError):
        return False


def _is_change(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() >= {"was", "now"}


def _table_of(is_entry: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_entry, value.values()))


# The fields that something is computed from. Any other is only shown.
_IS_SOUND: dict[str, Callable[[Any], bool]] = {
    "event": lambda value: isinstance(value, str),
    "time": _is_time,
    **dict.fromkeys(("step", "reached", "origin", "failures", "bytes", "writers"), _is_step),
    **dict.fromkeys(("stall_seconds", "write_seconds", "cost_seconds"), _is_duration),
    **dict.fromkeys(("seconds", "account"), _table_of(_is_duration)),
    "changes": _table_of(_is_change),
    "dropped": _table_of(lambda _: True),
}


def events_of(folder: Folder) -> list[Event]:
    return sound_events(read_rows(folder.local / EVENTS))


def sound_events(rows: Iterable[dict[str, Any]]) -> list[Event]:
    """Return the rows that have an `event` and a `step`, without fields that an edit has made unusable.

    They are redacted, since those of format 1 may hold secrets.
    """
    events = ({k: v for k, v in row.items() if k not in _IS_SOUND or _IS_SOUND[k](v)} for row in rows)
    return list(redacted([event for event in events if event.keys() >= {"event", "step"}]))


def last_turn(events: Iterable[Event]) -> Event:
    """Return the event with which the run last began or ended, or {}. A save may be logged after it."""
    kinds = ("start", "loop", "stop", "fail", "hang", "finish", "fork")
    turns = [event for event in events if event["event"] in kinds]
    return turns[-1] if turns else {}


def changes_in(events: Iterable[Event]) -> list[Event]:
    """Return the changes that hold, oldest first. A start from an earlier checkpoint undoes later ones."""
    held: list[Event] = []
    for event in events:
        if event["event"] == "start":
            held = [change for change in held if change["step"] <= event["step"]]
        elif event["event"] in ("change", "fork") and "changes" in event:
            held.append(event)
    return held


def saves_in(events: Iterable[Event]) -> set[int]:
    """Return the steps that were saved. A start from an earlier checkpoint undoes later saves."""
    steps: set[int] = set()
    for event in events:
        if event["event"] == "start":
            steps = {step for step in steps if step <= event["step"]}
        elif event["event"] == "save":
            steps.add(event["step"])
    return steps


def origin_of(events: Iterable[Event]) -> int:
    """Return the step that the run began at: 0, unless a warm start took over another run's."""
    for event in events:
        if event["event"] == "start" and not event.get("resumed"):
            return int(event["step"])
        if event["event"] == "fork" and "origin" in event:
            return int(event["origin"])
    return 0


def undone_since(step: int, changes: list[Event]) -> dict[str, Any]:
    """Return the value at `step` of each part of the identity that has changed since."""
    values: dict[str, Any] = {}
    for event in reversed(changes):
        if event["step"] > step:
            values |= event.get("dropped", {})
            values |= {key: change["was"] for key, change in event["changes"].items()}
    return values


def config_at(step: int, config: Mapping[str, Any], changes: list[Event]) -> dict[str, Any]:
    """Return the config as it was for going on from `step`."""
    earlier = copy.deepcopy(dict(config))
    for key, value in undone_since(step, changes).items():
        section, _, name = key.rpartition(".")
        holder = earlier.get(section) if section else earlier
        # The identity also holds what is no setting, such as the data's fingerprint.
        if key != "task" and isinstance(holder, dict) and name in holder:
            holder[name] = _as_setting(key, value)
    return earlier


def _as_setting(key: str, value: Any) -> Any:
    if key == "eval.best" and isinstance(value, list):
        with suppress(TypeError, ValueError):
            return dict(value) if all(isinstance(pair, list) for pair in value) else value
    return value
