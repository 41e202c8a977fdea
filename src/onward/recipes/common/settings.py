"""Types and checks that the recipes' settings share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from pydantic import Field

from onward import OnwardError

Count = Annotated[int, Field(gt=0)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Rate = Annotated[float, Field(ge=0, lt=1)]

FREE = {"operational": True}
"""The metadata of a field that may change on resume."""


@dataclass(kw_only=True)
class CheckSettings:
    """The setting that overrules a recipe's `data_faults`, for data that is rare but right."""

    check_data: bool = field(default=True, metadata=FREE)

    def _unless_overruled(self, faults: Sequence[str]) -> list[str]:
        cure = "If the data is meant to be so, set task.check_data=false."
        return [f"{fault} {cure}" for fault in faults] if self.check_data else []


def switch(value: Any) -> Any:
    """For a section that can be off: `true` stands for its defaults."""
    return ({} if value else None) if isinstance(value, bool) else value


def listed(value: Any) -> list[Any]:
    """For a setting that takes one value or several."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def refuse_unused(task: Any, names: Collection[str], reason: str) -> None:
    """A setting that does nothing is most likely a mistake."""
    for each in fields(task):
        if each.name in names and getattr(task, each.name) not in (each.default, []):
            key = each.metadata.get("setting", each.name)
            raise OnwardError(f"task.{key} would have no effect: {reason}. Leave it out.")


def held_out(size: float, total: int, setting: str = "task.valid_size") -> int:
    """How many of `total` a share below 1, or a number, stands for. A share is one at least."""
    if size >= 1 and size % 1:
        raise OnwardError(f"{setting} is {size}. Give a share below 1, or a whole number.")
    return int(size) or (max(1, round(size * total)) if size else 0)
