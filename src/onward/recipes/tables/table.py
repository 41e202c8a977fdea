"""What every format is read into."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.recipes.tables.files import format_of, place


@dataclass(frozen=True)
class Table:
    """The requested columns of one file."""

    path: Path
    columns: list[list[Any]]
    """In the order asked: text for CSV and TSV, native values for JSONL and Parquet."""
    lines: Sequence[int]
    """Where each row starts in the file, from 1. For Parquet, the row's number."""

    def where(self, row: int) -> str:
        """The place of a row (counted from 0) for an error message: "train.tsv, line 12"."""
        unit = "row" if format_of(self.path) == "parquet" else "line"
        return place(self.path, self.lines[row], unit)
