"""Excel workbooks, through openpyxl: which sheet holds the table, and what its cells stand for."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from onward import OnwardError
from onward.recipes.common.files import ALWAYS_UNPACKED, MAX_GROWTH, QuotingError, open_bounded, place
from onward.recipes.common.summaries import first_few
from onward.recipes.common.tables.delimited import LAYOUT_ROWS, Headerless, Row, table_of
from onward.recipes.common.tables.table import Table, Wanted, count_named, fold

_ERRORS = {"#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#N/A", "#SPILL!", "#CALC!"}
_ESCAPED_RETURN = re.compile(r"(_x000D_|\r)\n?")


class _Number(str):
    """A cell that holds a number. As text it shows the table's layout, and its `value` is not ambiguous."""

    @property
    def value(self) -> int | float:
        return int(self) if self.lstrip("-").isdigit() else float(self)


class _Blank(str):
    """A cell without a value. It has only a style, or a formula that was never computed."""


class _Failed(str):
    """A cell whose formula has no result, which matters only if the cell is read."""


def read_workbook(
    path: Path,
    wanted: Wanted,
    *,
    sheet: str | None,
    header: bool | None,
    headerless: Headerless | None,
    with_ids: bool,
) -> Table:
    with _opened(path) as book:
        chosen, others = _choose_sheet(path, book, wanted, sheet)
        rows = list(_rows(chosen))
        if any(isinstance(cell, _Blank) for row in rows for cell in row.cells):
            _mark_formulas_without_results(path, chosen.title, rows)
    rows = [row for row in rows if any(map(str.strip, row.cells))]
    width = max((len(row.cells) for row in rows), default=0)
    padded = (Row(number, cells + [""] * (width - len(cells))) for number, cells in rows)
    table = table_of(path, padded, wanted, header, headerless, with_ids)
    for setting, cells in zip(wanted, table.columns, strict=False):
        for row, cell in enumerate(cells):
            if isinstance(cell, _Failed):
                raise OnwardError(f"{place(path, table.lines[row])}: {setting} {cell}")
    return replace(
        table,
        columns=[_values(cells) for cells in table.columns],
        ids={name: _values(cells) for name, cells in table.ids.items()},
        passed_over=[*table.passed_over, *[f"all sheets but {chosen.title!r}"] * bool(others)],
    )


def likely_names(path: Path, wanted: Wanted, sheet: str | None) -> list[str]:
    """The cells of the early row that holds the most of the wanted names."""
    with _opened(path) as book:
        sheets = [each for each in book.worksheets if sheet and fold(each.title) == fold(sheet)]
        rows = [row.cells for each in sheets or _visible(book) for row in _head(each)]
    return max(rows, key=lambda cells: count_named(wanted, cells), default=[])


def _choose_sheet(path: Path, book: Any, wanted: Wanted, name: str | None) -> tuple[Any, int]:
    """The sheet that is named, or the only one that has the wanted columns, and how many others there are."""
    sheets = book.worksheets
    if name is not None and len(sheets) > 1:
        fitting = [sheet for sheet in sheets if fold(sheet.title) == fold(name)]
        fault = f"has no sheet {name!r}"
    else:
        heads = {sheet: head for sheet in _visible(book) if (head := _head(sheet))}
        named = {sheet: max(count_named(wanted, row.cells) for row in head) for sheet, head in heads.items()}
        fitting = [sheet for sheet in named if named[sheet] == max(named.values())] or sheets[:1]
        fault = "has several sheets that could hold the table"
    if len(fitting) != 1:
        titles = first_few(repr(sheet.title) for sheet in fitting or sheets)
        raise OnwardError(f"{path} {fault}. Set task.sheet to one of {titles}.")
    return fitting[0], len(sheets) - 1


def _visible(book: Any) -> list[Any]:
    return [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]


def _head(sheet: Any) -> list[Row]:
    return list(islice((row for row in _rows(sheet) if any(map(str.strip, row.cells))), LAYOUT_ROWS))


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs record a wrong size, and rows would be lost
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        if cells:
            yield Row(number, list(map(_text, cells)))


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        # A formula that gave the empty text has the type "str". A cell that is not in the file has no row.
        return _Blank() if cell.data_type == "n" and hasattr(cell, "row") else ""
    if cell.data_type == "e" and value in _ERRORS:
        return _Failed(f"is the error {value}. Correct the formula, or remove the row.")
    if isinstance(value, str):
        return _ESCAPED_RETURN.sub("\n", value)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if value % 1 == 0 and re.fullmatch("00+", cell.number_format or ""):  # a code such as 0389
        return str(int(value)).zfill(len(cell.number_format))
    # Excel keeps 15 digits, and shows 0.1 + 0.2 as 0.3.
    return _Number(int(value) if value % 1 == 0 else f"{value:.15g}")


def _mark_formulas_without_results(path: Path, title: str, rows: list[Row]) -> None:
    """Programs other than spreadsheets save formulas uncomputed, and those would be read as empty."""
    by_number = dict(rows)
    with _opened(path, with_results=False) as book:
        book[title].reset_dimensions()
        for cell in (cell for cells in book[title].iter_rows() for cell in cells if cell.data_type == "f"):
            if isinstance(by_number[cell.row][cell.column - 1], _Blank):
                by_number[cell.row][cell.column - 1] = _Failed(
                    "is a formula with no saved result. Open the file in a spreadsheet and save it again."
                )


def _values(cells: list[str]) -> list[Any]:
    return [
        cell.value if isinstance(cell, _Number) else "" if isinstance(cell, _Failed) else str(cell)
        for cell in cells
    ]


@contextmanager
def _opened(path: Path, with_results: bool = True) -> Iterator[Any]:
    import openpyxl

    with open_bounded(path) as file:
        content = file.read()
    try:
        unpacked = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist())
        if unpacked > max(ALWAYS_UNPACKED, MAX_GROWTH * len(content)):
            raise OnwardError(f"{path} unpacks to over {MAX_GROWTH} times its size. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            book = openpyxl.load_workbook(
                io.BytesIO(content), read_only=True, data_only=with_results, keep_links=False
            )
            with closing(book):
                yield book
    except (OnwardError, MemoryError):
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise their own
        fault = f"{path} cannot be read as an Excel workbook"
        cure = "Open it in a spreadsheet, and save it as .xlsx without a password."
        raise QuotingError(f"{fault} ({error}). {cure}", f"{fault}. {cure}") from None
