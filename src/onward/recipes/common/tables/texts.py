"""Cells as texts."""

import math
from pathlib import Path
from typing import Any

from onward import OnwardError
from onward.recipes.common.tables.files import read_lines
from onward.recipes.common.tables.table import Table

AS_A_TABLE = "To read its columns, give it the suffix of its format, such as .csv or .jsonl."


def texts_in(table: Table, columns: list[list[Any]]) -> list[list[str]]:
    """A missing value is the empty text."""
    return [[_text(cell, table, row) for row, cell in enumerate(cells)] for cells in columns]


def plain_lines(path: Path, encoding: str, separator: str | None) -> list[str] | None:
    """The lines of a .txt file that is not a table."""
    if not path.name.lower().removesuffix(".gz").endswith(".txt"):
        return None
    lines = lines_of(path, encoding)
    is_table = not lines or any(mark in lines[0] for mark in ("\t", separator or "\t"))
    return None if is_table else lines


def lines_of(path: Path, encoding: str) -> list[str]:
    """Without their ends, or the white space that the file ends with."""
    text = "".join(read_lines(path, encoding)).rstrip()
    return text.split("\n") if text else []


def _text(cell: Any, table: Table, row: int) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if not isinstance(cell, str | int | float):
        raise OnwardError(f"{table.where(row)}: task.text should be text, but is {type(cell).__name__}.")
    return str(cell)
