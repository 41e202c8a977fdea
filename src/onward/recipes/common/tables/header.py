"""Finds a text table's header, if it has one, and the wanted columns in it."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from onward import OnwardError
from onward.recipes.common.tables.columns import Wanted, count_named, fold, locate
from onward.recipes.common.tables.files import QuotingError, place

Headerless = Callable[[list[list[str]]], Sequence[int] | None]

_MAX_TITLE_ROWS = 20
_NUMBERS = re.compile(r"[-+.,; ]*+\d[-+.,; \deE]*+")  # one, or a list such as 4,27


class Row(NamedTuple):
    line: int
    cells: list[str]


class Layout(NamedTuple):
    header: int | None
    """The header's index among the rows. Any rows above it are a title."""
    positions: Sequence[int]


def find_layout(
    path: Path, rows: Sequence[Row], wanted: Wanted, header: bool | None, headerless: Headerless | None
) -> Layout:
    """Decides from the file's first rows that are not empty."""
    names = {setting: column for setting, column in wanted.items() if isinstance(column, str)}
    top = _named_row(rows, names) if names else _below_title(rows)
    first = rows[0].cells

    if not names:
        if header is None:
            header = _is_header(path, rows[top:], wanted)
            if not header and top > 0 and rows[top].line > rows[top - 1].line + 1:
                raise OnwardError(
                    f"{place(path, rows[0].line)} may be a title, or a row with empty cells. Remove a title, "
                    "or set task.header to true or false."
                )
    elif header is False or (header is None and count_named(names, rows[top].cells) == 0):
        if headerless and (positions := headerless([list(row.cells) for row in rows])) is not None:
            return Layout(None, positions)
        if header is False:
            setting, name = next(iter(names.items()))
            raise OnwardError(
                f"{setting} is {name!r}, but with task.header=false the columns of {path.name} have no "
                f"names. Give a number from 0 to {len(first) - 1}."
            )

    line, cells = rows[0 if header is False else top]
    hint = ""
    if names and count_named(names, cells) == 0:
        hint = " If the file has no header, give column numbers, counted from 0."
    if top > 0 and (header is False or hint):
        hint += f" Without a header, a title (line {rows[0].line}) must be removed."
    if len(cells) == 1:
        hint += " If it has more than one column, set task.separator."
    return Layout(None if header is False else top, locate(wanted, cells, place(path, line), hint))


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _below_title(rows: Sequence[Row]) -> int:
    """The first row with several filled cells. A title has one."""
    return next((i for i, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]) if _filled(row) > 1), 0)


def _named_row(rows: Sequence[Row], names: Wanted) -> int:
    """The first row that holds the most of the names."""
    counts = [count_named(names, row.cells) for row in rows[: _MAX_TITLE_ROWS + 1]]
    best = counts.index(max(counts))
    # One name below rows that look like data is a text that happens to be "text".
    chance = counts[best] == 1 and any(_filled(row) >= _filled(rows[best]) > 1 for row in rows[:best])
    return best if counts[best] and not chance else _below_title(rows)


def _is_header(path: Path, rows: Sequence[Row], wanted: Wanted) -> bool:
    """Whether the first row is evidently a header, for columns that are given by number."""
    line, first = rows[0]
    if any(_NUMBERS.fullmatch(cell) for cell in first):
        return False
    below = [[row.cells[i] for row in rows[1:] if i < len(row.cells)] for i in range(len(first))]
    for cell, values in zip(first, below, strict=True):
        if cell.strip() and values and all(_NUMBERS.fullmatch(value) for value in values):
            return True
    for setting, i in wanted.items():
        if not isinstance(i, int) or not 0 <= i < len(first) or first[i] in below[i]:
            continue
        if fold(first[i]) == setting.rpartition(".")[2]:
            return True
        if first[i].strip() and min(Counter(below[i]).values(), default=0) > 1:
            doubt = f"{place(path, line)} may be a header or a row"
            cure = "Set task.header=true or task.header=false."
            raise QuotingError(
                f"{doubt}: {first[i][:40]!r} appears once in a column whose other values repeat. {cure}",
                f"{doubt}. {cure}",
            )
    return False
