"""The `task.` settings of every recipe that reads tables."""

from dataclasses import dataclass, field
from typing import Any

from onward.recipes.common.settings import FREE

Column = str | int


@dataclass(kw_only=True)
class TableSettings:
    # How the files are read is no part of a run's identity: the data's fingerprint covers the effect.
    header: bool | None = field(default=None, metadata=FREE)
    separator: str | None = field(default=None, metadata=FREE)
    quoted: bool | None = field(default=None, metadata=FREE)
    encoding: str = field(default="utf-8", metadata=FREE)

    @property
    def table_options(self) -> dict[str, Any]:
        """The options of `read_table`."""
        return {name: getattr(self, name) for name in ("header", "separator", "quoted", "encoding")}
