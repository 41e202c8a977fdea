"""The `task.` settings of every recipe that reads tables."""

from dataclasses import dataclass, field
from typing import Any

from onward.recipes.settings import FREE

Column = str | int
# How the files are read is no part of a run's identity: the data's fingerprint covers the effect.
READING = FREE


@dataclass(kw_only=True)
class TableSettings:
    header: bool | None = field(default=None, metadata=READING)
    separator: str | None = field(default=None, metadata=READING)
    quoted: bool | None = field(default=None, metadata=READING)
    encoding: str = field(default="utf-8", metadata=READING)

    @property
    def _layout(self) -> dict[str, Any]:
        """The options of `read_table`."""
        return {name: getattr(self, name) for name in ("header", "separator", "quoted", "encoding")}
