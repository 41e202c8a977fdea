"""What every format is read into."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from onward.recipes.common.summaries import first_few
from onward.recipes.common.tables.files import format_of, place


@dataclass(frozen=True)
class Places:
    """Where some rows are in their file. It holds no cell, so it is cheap to keep."""

    path: Path
    numbers: Sequence[int]
    unit: str

    def __call__(self, row: int) -> str:
        """The place of a row, counted from 0: "train.tsv, line 12"."""
        return place(self.path, self.numbers[row], self.unit)

    def take(self, rows: Iterable[int]) -> Self:
        return replace(self, numbers=array("q", (self.numbers[row] for row in rows)))


@dataclass(frozen=True)
class Table:
    """The requested columns of one file."""

    path: Path
    columns: list[list[Any]]
    """In the order asked: text for CSV and TSV, native values for JSONL and Parquet."""
    lines: Sequence[int]
    """Where each row starts in the file, from 1. For Parquet, the row's number."""
    chosen: Mapping[str, str | int] = field(default_factory=dict)
    """Each setting's column, by the name that the file gives it or else by its number."""
    passed_over: Sequence[str] = ()
    """In words, the columns and rows that were not read."""

    @property
    def where(self) -> Places:
        return Places(self.path, self.lines, "row" if format_of(self.path) == "parquet" else "line")

    @property
    def choice_of_columns(self) -> str:
        return ", ".join(f"{setting}={column!r}" for setting, column in self.chosen.items())


def other_columns(names: Sequence[str | int], positions: Iterable[int]) -> list[str]:
    """Gives ["the column 'id'"], or nothing if all were read."""
    read = set(positions)
    others = [repr(name)[:40] for position, name in enumerate(names) if position not in read]
    return [f"the column{'s' * (len(others) > 1)} {first_few(others)}"] if others else []
