"""Read chosen columns from a CSV, TSV, JSON, Parquet or Excel file. common/README.md has the rules."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward import OnwardError
from onward.recipes.common.files import QuotingError, format_of, require_file
from onward.recipes.common.settings import FREE
from onward.recipes.common.tables.delimited import Headerless, likely_header, read_delimited
from onward.recipes.common.tables.records import first_keys, parquet_names, read_json, read_parquet
from onward.recipes.common.tables.table import Table, fold
from onward.recipes.common.tables.workbooks import likely_names, read_workbook

Column = str | int


@dataclass(kw_only=True)
class TableSettings:
    """The `task.*` settings of every recipe that reads tables."""

    # How the files are read is no part of a run's identity: the data's fingerprint covers the effect.
    header: bool | None = field(default=None, metadata=FREE)
    separator: str | None = field(default=None, metadata=FREE)
    quoted: bool | None = field(default=None, metadata=FREE)
    encoding: str = field(default="utf-8", metadata=FREE)
    sheet: str | None = field(default=None, metadata=FREE)

    @property
    def table_options(self) -> dict[str, Any]:
        """The options of `read_table`."""
        return {name: getattr(self, name) for name in ("header", "separator", "quoted", "encoding", "sheet")}


def read_table(
    path: Path,
    columns: Mapping[str, str | int],
    *,
    header: bool | None = None,
    separator: str | None = None,
    quoted: bool | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
    headerless: Headerless | None = None,
    with_ids: bool = False,
    private: bool = False,
) -> Table:
    """Reads some columns of a CSV, TSV, JSON, JSONL, Parquet or Excel file, gzipped or not.

    `columns` maps a setting's name (for messages) to a column's name or its number from 0. `header`,
    `separator`, `quoted`, `encoding` and `sheet` are the user's `task.` settings; None means work it out.
    `headerless` recognises a known layout: when no header holds the named columns, it is given the first
    rows and returns a number for each of `columns`, or None. With `private`, no message quotes a cell.
    `with_ids` also reads the columns that are named like ids.
    """
    with _refusing(path, private):
        match _format(path, separator):
            case "parquet":
                table = read_parquet(path, columns, with_ids)
            case "json" | "jsonl":
                table = read_json(path, columns, encoding, with_ids)
            case "xlsx":
                table = read_workbook(
                    path, columns, sheet=sheet, header=header, headerless=headerless, with_ids=with_ids
                )
            case _:
                table = read_delimited(
                    path,
                    columns,
                    header=header,
                    separator=separator,
                    quoted=quoted,
                    encoding=encoding,
                    headerless=headerless,
                    with_ids=with_ids,
                )
    if not table.lines:
        raise OnwardError(f"{path} has no rows of data. Check that it is the right file and was saved whole.")
    return table


def columns_among(
    path: Path,
    names: Collection[str],
    *,
    separator: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> set[str]:
    """Which of these columns the file has, for a recipe with optional ones. No message quotes a cell."""
    wanted = {name: name for name in names}
    with _refusing(path, private=True):
        match _format(path, separator):
            case "parquet":
                found = parquet_names(path)
            case "json" | "jsonl":
                found = first_keys(path, wanted, encoding)
            case "xlsx":
                found = likely_names(path, wanted, sheet)
            case _:
                found = likely_header(path, wanted, separator, encoding)
    present = set(map(fold, found))
    return {name for name in names if fold(name) in present}


def _format(path: Path, separator: str | None) -> str | None:
    require_file(path)
    if format_of(path) is None and separator is None:
        raise OnwardError(
            f"{path} is not in a known format. Save it as .csv, .tsv, .xlsx, .json, .jsonl or .parquet "
            "(gzipped or not), or set task.separator to read it as separated text."
        )
    return format_of(path)


@contextmanager
def _refusing(path: Path, private: bool) -> Iterator[None]:
    try:
        yield
    except QuotingError as error:
        raise OnwardError(error.discreet if private else str(error)) from None
    except MemoryError:
        raise OnwardError(
            f"{path} does not fit in memory, where a table is held. Give fewer rows or columns."
        ) from None
