"""Hands a file to the reader of its format."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from onward.errors import OnwardError
from onward.recipes.tables.delimited import read_delimited
from onward.recipes.tables.files import format_of
from onward.recipes.tables.jsonl import read_jsonl
from onward.recipes.tables.parquet import read_parquet
from onward.recipes.tables.table import Table


def read_table(
    path: Path,
    columns: Mapping[str, str | int],
    *,
    header: bool | None = None,
    separator: str | None = None,
    quoted: bool | None = None,
    encoding: str = "utf-8",
    headerless: Callable[[list[str]], Sequence[int] | None] | None = None,
) -> Table:
    """Reads some columns of a CSV, TSV, JSONL or Parquet file, gzipped or not.

    `columns` maps a setting's name (for messages) to a column's name or its number from 0. `header`,
    `separator`, `quoted` and `encoding` are the user's `task.` settings; None means work it out.
    `headerless` recognises a known layout: when no header holds the named columns, it is given the first
    row and returns a number for each of `columns`, or None.
    """
    if path.is_dir():
        raise OnwardError(f"{path} is a folder. Name one file in it.")
    if not path.exists():
        raise OnwardError(f"{path} does not exist. Check the path: a relative one starts from {Path.cwd()}.")

    match format_of(path):
        case "parquet":
            table = read_parquet(path, columns)
        case "jsonl":
            table = read_jsonl(path, columns, encoding)
        case None if separator is None:
            raise OnwardError(
                f"{path} is not in a known format. Save it as .csv, .tsv, .jsonl or .parquet (gzipped or "
                "not), or set task.separator to read it as separated text."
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
            )
    if not table.lines:
        raise OnwardError(f"{path} has no rows of data. Check that it is the right file and was saved whole.")
    return table
