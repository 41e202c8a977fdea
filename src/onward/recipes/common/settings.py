"""Types and checks that the recipes' settings share."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field

from onward import OnwardError

Count = Annotated[int, Field(gt=0)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Rate = Annotated[float, Field(ge=0, lt=1)]

FREE = {"operational": True}
"""The metadata of a field that may change on resume."""


def switch(value: Any) -> Any:
    """For a section that can be off: `true` stands for its defaults."""
    return ({} if value else None) if isinstance(value, bool) else value


def listed(value: Any) -> list[Any]:
    """For a setting that takes one value or several."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def unused_if(condition: object, names: Iterable[str], reason: str) -> dict[str, str]:
    """Give the entries of `Task.unused_fields` for some fields, if the condition holds."""
    return dict.fromkeys(names, reason) if condition else {}


def held_out(size: float, total: int, setting: str = "task.valid_size") -> int:
    """How many of `total` a share below 1, or a number, stands for. A share is one at least."""
    if size >= 1 and size % 1:
        raise OnwardError(f"{setting} is {size}. Give a share below 1, or a whole number.")
    return int(size) or (max(1, round(size * total)) if size else 0)
