"""CSV and TSV: lines become rows, the first rows give the layout, and the rest give the columns."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from onward import OnwardError
from onward.recipes.common.files import MAX_LINE, QuotingError, format_of, place, read_lines
from onward.recipes.common.summaries import if_any
from onward.recipes.common.tables.dialect import find_separator, guess_quoted, is_spaced
from onward.recipes.common.tables.table import (
    Table,
    Wanted,
    count_named,
    fold,
    id_columns,
    locate,
    other_columns,
)

Headerless = Callable[[list[list[str]]], Sequence[int] | None]

LAYOUT_ROWS = 200

_MAX_TITLE_ROWS = 20
_NUMBERS = re.compile(r"[-+.,; ]*+\d[-+.,; \deE]*+")  # one, or a list such as 4,27


class Row(NamedTuple):
    """The cells of a row, and the line on which it starts."""

    line: int
    cells: list[str]


class Layout(NamedTuple):
    """Where a table's header and its wanted columns are."""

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
    if len(cells) == 1 and format_of(path) != "xlsx":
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


def read_delimited(
    path: Path,
    wanted: Wanted,
    *,
    header: bool | None,
    separator: str | None,
    quoted: bool | None,
    encoding: str,
    headerless: Headerless | None,
    with_ids: bool,
) -> Table:
    _allow_long_cells()
    lines = list(read_lines(path, encoding))
    separator = find_separator(path, lines, wanted, separator)
    spaced = is_spaced(lines, separator)
    if quoted is None:
        quoted = guess_quoted(path, lines, separator, spaced)

    empty: list[int] = []
    rows = _rows(path, lines, separator, quoted, spaced, empty)
    cure = (
        f"a text that holds {separator!r} or a line break needs quotes around it. The file was read with "
        f"task.separator={separator!r} and task.quoted={str(quoted).lower()}."
    )
    table = table_of(path, rows, wanted, header, headerless, with_ids, cure)
    return replace(table, passed_over=[*table.passed_over, *if_any(len(empty), "row", "with nothing")])


def table_of(
    path: Path,
    rows: Iterator[Row],
    wanted: Wanted,
    header: bool | None,
    headerless: Headerless | None,
    with_ids: bool,
    uneven_cure: str = "",
) -> Table:
    """Finds the header among rows that are not empty, and takes the wanted columns from below it."""
    head = list(islice(rows, LAYOUT_ROWS))
    if not head:
        return Table(path, [], [])
    top, positions = find_layout(path, head, wanted, header, headerless)
    model = head[top or 0]
    width = max([_filled_width(model.cells), *(position + 1 for position in positions)])
    names: list[str | int] = [
        i if top is None else cell.strip() or i for i, cell in enumerate(model.cells[:width])
    ]
    ids = id_columns(names, positions) if with_ids else {}
    read = [*positions, *ids.values()]

    columns: list[list[str]] = [[] for _ in read]
    starts, repeats = [], 0
    for line, cells in chain(head if top is None else head[top + 1 :], rows):
        if top is not None and width > 1 and cells == model.cells:
            repeats += 1  # the header again, where two files were joined
            continue
        if len(cells) != len(model.cells) and not _filled_width(cells) <= width <= len(cells):
            raise OnwardError(
                f"{place(path, line)} has {len(cells)} cell{'s' * (len(cells) > 1)} where line {model.line} "
                f"has {len(model.cells)}. Mend or remove that row; {uneven_cure}"
            )
        starts.append(line)
        for column, position in zip(columns, read, strict=True):
            column.append(cells[position])
    passed_over = [
        *other_columns(names, read),
        *if_any(top or 0, "row", "above the header"),
        *if_any(repeats, "row", "with the header again"),
    ]
    chosen = {setting: names[position] for setting, position in zip(wanted, positions, strict=True)}
    of_ids = dict(zip(ids, columns[len(positions) :], strict=True))
    return Table(path, columns[: len(positions)], starts, chosen, passed_over, of_ids)


def likely_header(path: Path, wanted: Wanted, separator: str | None, encoding: str) -> list[str]:
    """The cells of the early row that holds the most of the wanted names. The rest is not read."""
    _allow_long_cells()
    lines = list(islice(filter(str.strip, read_lines(path, encoding)), LAYOUT_ROWS))
    separator = find_separator(path, lines, wanted, separator)
    rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines)
    return max(rows, key=lambda cells: count_named(wanted, cells), default=[])


def _allow_long_cells() -> None:
    """The limit is the whole process's, so it is only ever raised."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE + 1))


def _rows(
    path: Path, lines: Sequence[str], separator: str, quoted: bool, spaced: bool, empty: list[int]
) -> Iterator[Row]:
    """The rows that are not empty. The lines of the others are added to `empty`."""
    quote = '"' if quoted else None
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=spaced, strict=True)
    start = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(start, cells)
            else:
                empty.append(start)
            start = reader.line_num + 1
    except csv.Error:
        raise OnwardError(
            f'{place(path, start)} opens a quote that does not close at the end of its cell. Write a " '
            'inside a quoted cell as "", or set task.quoted=false if quotes are just text in this file.'
        ) from None


def _filled_width(cells: Sequence[str]) -> int:
    """A row's width without the empty cells that spreadsheets leave at its end."""
    return max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)
