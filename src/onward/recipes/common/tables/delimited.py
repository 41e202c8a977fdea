"""CSV and TSV: lines become rows, the first rows give the layout, and the rest give the columns."""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from onward import OnwardError
from onward.recipes.common.summaries import if_any
from onward.recipes.common.tables.columns import Wanted, count_named
from onward.recipes.common.tables.dialect import find_separator, guess_quoted, is_spaced
from onward.recipes.common.tables.files import MAX_LINE, place, read_lines
from onward.recipes.common.tables.header import Headerless, Row, find_layout
from onward.recipes.common.tables.table import Table, other_columns

_LAYOUT_ROWS = 200


def read_delimited(
    path: Path,
    wanted: Wanted,
    *,
    header: bool | None,
    separator: str | None,
    quoted: bool | None,
    encoding: str,
    headerless: Headerless | None,
) -> Table:
    _allow_long_cells()
    lines = list(read_lines(path, encoding))
    separator = find_separator(path, lines, wanted, separator)
    spaced = is_spaced(lines, separator)
    if quoted is None:
        quoted = guess_quoted(path, lines, separator, spaced)

    empty: list[int] = []
    rows = _rows(path, lines, separator, quoted, spaced, empty)
    head = list(islice(rows, _LAYOUT_ROWS))
    if not head:
        return Table(path, [], [])
    top, positions = find_layout(path, head, wanted, header, headerless)
    model = head[top or 0]
    width = max([_filled_width(model.cells), *(position + 1 for position in positions)])

    columns: list[list[str]] = [[] for _ in positions]
    starts, repeats = [], 0
    for line, cells in chain(head if top is None else head[top + 1 :], rows):
        if top is not None and width > 1 and cells == model.cells:
            repeats += 1  # the header again, where two files were joined
            continue
        if len(cells) != len(model.cells) and not _filled_width(cells) <= width <= len(cells):
            raise OnwardError(
                f"{place(path, line)} has {len(cells)} cell{'s' * (len(cells) > 1)} where line {model.line} "
                f"has {len(model.cells)}. Mend or remove that row; a text that holds {separator!r} or a "
                f"line break needs quotes around it. The file was read with task.separator={separator!r} "
                f"and task.quoted={str(quoted).lower()}."
            )
        starts.append(line)
        for column, position in zip(columns, positions, strict=True):
            column.append(cells[position])
    names: list[str | int] = [
        i if top is None else cell.strip() or i for i, cell in enumerate(model.cells[:width])
    ]
    passed_over = [
        *other_columns(names, positions),
        *if_any(top or 0, "row", "above the header"),
        *if_any(repeats, "row", "with the header again"),
        *if_any(len(empty), "row", "with nothing"),
    ]
    chosen = {setting: names[position] for setting, position in zip(wanted, positions, strict=True)}
    return Table(path, columns, starts, chosen, passed_over)


def likely_header(path: Path, wanted: Wanted, separator: str | None, encoding: str) -> list[str]:
    """The cells of the early row that holds the most of the wanted names. The rest is not read."""
    _allow_long_cells()
    lines = list(islice(filter(str.strip, read_lines(path, encoding)), _LAYOUT_ROWS))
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
