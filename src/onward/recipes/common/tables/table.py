"""What every format is read into: how its columns are found by name, and how its cells become texts."""

import math
import re
import unicodedata
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from onward import OnwardError
from onward.recipes.common.files import QuotingError, place, read_lines
from onward.recipes.common.summaries import first_few
from onward.toolkit import suggestion

Wanted = Mapping[str, str | int]
"""The name of each setting, and the column's name or number that it holds."""

AS_A_TABLE = "To read its columns, give it the suffix of its format, such as .csv or .jsonl."

_ID_NAME = re.compile(r"(?i:^(idx|index|[gu]?uid)|(^|[-_. ])id)$|[a-z](Id|ID)$")


def fold(name: str) -> str:
    """A name without the letter case, padding and Unicode form that do not tell columns apart."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def count_named(wanted: Wanted, cells: Sequence[str]) -> int:
    """How many of the columns wanted by name are among the cells."""
    present = {fold(cell) for cell in cells}
    return sum(fold(column) in present for column in wanted.values() if isinstance(column, str))


def locate(wanted: Wanted, names: Sequence[str], where: str, hint: str = "") -> list[int]:
    """The position of each wanted column. The hint ends the message if one is not there."""
    return [
        _by_name(setting, column, names, where, hint)
        if isinstance(column, str)
        else _by_number(setting, column, len(names), where, hint)
        for setting, column in wanted.items()
    ]


def _by_number(setting: str, number: int, width: int, where: str, hint: str) -> int:
    if not 0 <= number < width:
        raise OnwardError(
            f"{where} has no column {number} ({setting}). "
            f"Columns are counted from 0, and the last is {width - 1}.{hint}"
        )
    return number


def _by_name(setting: str, name: str, names: Sequence[str], where: str, hint: str) -> int:
    found = [i for i, other in enumerate(names) if other == name]
    found = found or [i for i, other in enumerate(names) if fold(other) == fold(name)]
    if len(found) == 1:
        return found[0]
    if found:
        raise OnwardError(
            f"{where} has {len(found)} columns called {name!r}. Rename one, "
            f"or choose by number: {setting}={found[0]} or {setting}={found[1]}."
        )
    # A file with no header shows whole texts here.
    short = [other.strip()[:40] for other in names[:1000] if other.strip()]
    advice = suggestion(name, short)
    if advice.endswith("?"):
        advice += f" The columns are: {', '.join(short[:30])}{', ...' if len(short) > 30 else '.'}"
    fault = f"{where} has no column {name!r} ({setting})."
    raise QuotingError(f"{fault} {advice}{hint}", f"{fault} Give a name from the file's header.{hint}")


@dataclass(frozen=True)
class Places:
    """Where some rows are in their file. It holds no cell, so it is cheap to keep."""

    path: Path
    numbers: Sequence[int]
    unit: str | None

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
    """In the order asked: text for CSV and TSV, native values for the other formats."""
    lines: Sequence[int]
    """Where each row starts in the file, from 1. Or, where there are no lines, its number."""
    chosen: Mapping[str, str | int] = field(default_factory=dict)
    """Each setting's column, by the name that the file gives it or else by its number."""
    passed_over: Sequence[str] = ()
    """In words, the columns and rows that were not read."""
    ids: Mapping[str, list[Any]] = field(default_factory=dict)
    """The other columns that are named like ids, if they were asked for."""
    unit: str | None = None
    """What `lines` counts, where the file's suffix does not tell."""

    @property
    def where(self) -> Places:
        return Places(self.path, self.lines, self.unit)

    @property
    def choice_of_columns(self) -> str:
        return ", ".join(f"{setting}={column!r}" for setting, column in self.chosen.items())

    def carried(self) -> dict[str, Sequence[Any]]:
        """The ids and the chosen columns by name, to stand beside each row's prediction."""
        names = (name if isinstance(name, str) else f"column {name}" for name in self.chosen.values())
        return {
            name: [cell if isinstance(cell, str | int | float | None) else str(cell) for cell in cells]
            for name, cells in [*self.ids.items(), *zip(names, self.columns, strict=True)]
        }


def id_columns(names: Sequence[str | int], positions: Sequence[int]) -> dict[str, int]:
    """Where the columns are that are named like ids, such as `idx` or `ReviewId`, and are not chosen."""
    return {
        name: position
        for position, name in enumerate(names)
        if isinstance(name, str) and position not in positions and _ID_NAME.search(name)
    }


def other_columns(names: Sequence[str | int], positions: Iterable[int]) -> list[str]:
    """Gives ["the column 'id'"], or nothing if all were read."""
    read = set(positions)
    others = [repr(name)[:40] for position, name in enumerate(names) if position not in read]
    return [f"the column{'s' * (len(others) > 1)} {first_few(others)}"] if others else []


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
