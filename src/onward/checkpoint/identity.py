"""The values that decide a run's result. A resume with other values is refused unless they are accepted."""

import json
from collections.abc import Mapping
from typing import Any

from onward.errors import OnwardError
from onward.metrics.progress import aligned
from onward.redaction import may_be_equal, redacted

Changes = dict[str, tuple[Any, Any]]


def as_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    stored: dict[str, Any] = redacted(json.loads(json.dumps(values)))
    return stored


def changes_between(was: Mapping[str, Any], now: Mapping[str, Any]) -> Changes:
    """A key that one side lacks is no change, so that a setting added by a later version refuses no run."""
    pairs = {
        key: (was[key], value)
        for key, value in now.items()
        if key in was and not may_be_equal(was[key], value)
    }
    return {key: (a, b) for key, (a, b) in pairs.items() if a != b and repr(a) != repr(b)}  # repr, for NaN


def as_event(changes: Changes, was: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """`dropped` has what no longer counts, such as the length once the schedule does not depend on it."""
    listed = {"changes": {key: {"was": a, "now": b} for key, (a, b) in changes.items()}}
    dropped = {key: value for key, value in was.items() if key not in now}
    return listed | ({"dropped": dropped} if dropped else {})


def refusal(folder: object, step: int, changes: Changes, hint: str = "") -> OnwardError:
    return OnwardError(
        f"{folder} cannot resume from step {step}: what decides the result has changed.\n\n"
        f"{table(changes)}\n\n"
        "Nothing was written. Put the old values back, train in another folder, or add --accept-changes\n"
        f"(accept_changes=True in Python) to use the new ones from step {step} on.{hint}"
    )


def table(changes: Changes, headings: tuple[str, str, str] = ("setting", "was", "now")) -> str:
    rows = [headings, *((key, _shown(was), _shown(now)) for key, (was, now) in changes.items())]
    return aligned(rows, "  ")


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
