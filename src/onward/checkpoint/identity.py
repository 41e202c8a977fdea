"""The values that decide a run's result. A resume with other values is refused unless they are accepted."""

import json
import math
from collections.abc import Mapping
from typing import Any

from onward.checkpoint.manifest import Manifest, checksum
from onward.errors import OnwardError
from onward.metrics.progress import aligned
from onward.redaction import may_be_equal, redacted

Changes = dict[str, tuple[Any, Any]]

DATA_CONTENTS, VALIDATION_CONTENTS = "data contents", "validation data contents"
"""Keys of their own, so that a run that was stored without them has nothing to compare."""
CONTENTS_OF = "contents of "  # a variable
# A change of about 1% in the size of the floats. Rounding to half precision is a tenth of that.
_TOLERANCE = 0.02


def as_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    stored: dict[str, Any] = redacted(json.loads(json.dumps(values)))
    return stored


def changes_between(was: Mapping[str, Any], now: Mapping[str, Any]) -> Changes:
    """A key that one side lacks is no change, so that a setting added by a later version refuses no run."""
    pairs = {
        key: (was[key], value)
        for key, value in now.items()
        if key in was and not _may_be_equal(key, was[key], value)
    }
    return {key: (a, b) for key, (a, b) in pairs.items() if a != b and repr(a) != repr(b)}  # repr, for NaN


def may_be_same_contents(a: Any, b: Any) -> bool:
    """Tell whether two digests of data differ by no more than rounding. One that is None may be any."""
    if not (isinstance(a, str) and isinstance(b, str)):
        return True
    (hash_a, *floats_a), (hash_b, *floats_b) = a.split(" "), b.split(" ")
    try:
        return hash_a == hash_b and math.dist([*map(float, floats_a)], [*map(float, floats_b)]) <= _TOLERANCE
    except ValueError:
        return False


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


def unseeded_hint(folder: object, manifest: Manifest) -> str:
    """Return a last line for a refusal, if the script may have drawn at random what has changed."""
    if not (origin := manifest.seed_origin):
        return ""
    is_drawn = origin.numpy_entropy is not None or origin.random_state is not None
    if is_drawn or (origin.torch_seed is not None and "task" not in manifest.identity):
        return (
            f"\nIf the script draws these at random, put onward.repeat_draws({str(folder)!r}) at its top.\n"
            "The global generators then draw what they drew at the first start."
        )
    if origin.given is None and "task" not in manifest.identity:
        return "\nIf the script draws these at random, call onward.seed(0) at its top, and begin again."
    return ""


def table(changes: Changes, headings: tuple[str, str, str] = ("setting", "was", "now")) -> str:
    rows = [headings, *((key, _shown(key, was), _shown(key, now)) for key, (was, now) in changes.items())]
    return aligned(rows, "  ")


def _may_be_equal(key: str, a: Any, b: Any) -> bool:
    return may_be_same_contents(a, b) if _is_of_contents(key) else may_be_equal(a, b)


def _is_of_contents(key: str) -> bool:
    return key in (DATA_CONTENTS, VALIDATION_CONTENTS) or key.startswith(CONTENTS_OF)


def _shown(key: str, value: Any) -> str:
    if _is_of_contents(key) and isinstance(value, str):
        return f"digest {checksum(value.encode())[:12]}"
    return value if isinstance(value, str) else json.dumps(value)
