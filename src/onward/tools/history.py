"""The settings that a run had at an earlier step. `config.yaml` holds the latest, and the events the rest."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from onward.record.jsonl import EVENTS, read_rows
from onward.store.folder import Folder

Event = dict[str, Any]


def events_of(folder: Folder) -> list[Event]:
    return [row for row in read_rows(folder.local / EVENTS) if isinstance(row.get("step"), int)]


def last_turn(events: Iterable[Event]) -> Event:
    """How the run last began or ended, or nothing. A save that was under way may be logged after it."""
    turns = [event for event in events if event.get("event") in ("start", "stop", "fail", "finish", "fork")]
    return turns[-1] if turns else {}


def changes_in(events: Iterable[Event]) -> list[Event]:
    """The changes that hold, oldest first. A start from an earlier checkpoint undoes those after it."""
    held: list[Event] = []
    for event in events:
        if event.get("event") == "start":
            held = [change for change in held if change["step"] <= event["step"]]
        elif event.get("event") in ("change", "fork") and _is_table(event.get("changes")):
            held.append(event)
    return held


def origin_of(events: Iterable[Event]) -> int:
    """The step that the run began at: 0, unless a warm start took over another's."""
    for event in events:
        if event.get("event") == "start" and not event.get("resumed"):
            return int(event["step"])
        if event.get("event") == "fork" and isinstance(origin := event.get("origin"), int):
            return origin
    return 0


def undone_since(step: int, changes: list[Event]) -> dict[str, Any]:
    """Of each part of the identity that has changed after `step`, the value for going on from there."""
    values: dict[str, Any] = {}
    for event in reversed(changes):
        if event["step"] > step:
            values |= dropped if isinstance(dropped := event.get("dropped"), dict) else {}
            values |= {key: change["was"] for key, change in event["changes"].items()}
    return values


def config_at(step: int, config: Mapping[str, Any], changes: list[Event]) -> dict[str, Any]:
    """As it was for going on from `step`."""
    earlier = copy.deepcopy(dict(config))
    for key, value in undone_since(step, changes).items():
        section, _, name = key.rpartition(".")
        holder = earlier.get(section) if section else earlier
        # The identity also holds what is no setting, such as the data's fingerprint.
        if key != "task" and isinstance(holder, dict) and name in holder:
            holder[name] = _as_setting(key, value)
    return earlier


def _is_table(changes: Any) -> bool:
    return isinstance(changes, dict) and all(
        isinstance(change, dict) and change.keys() >= {"was", "now"} for change in changes.values()
    )


def _as_setting(key: str, value: Any) -> Any:
    are_pairs = key == "eval.best" and isinstance(value, list) and all(isinstance(v, list) for v in value)
    return dict(value) if are_pairs else value
