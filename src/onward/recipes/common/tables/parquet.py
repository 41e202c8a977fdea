"""Parquet, of which only the wanted columns are loaded."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onward import OnwardError
from onward.recipes.common.tables.columns import Wanted, locate
from onward.recipes.common.tables.files import QuotingError, open_bounded
from onward.recipes.common.tables.table import Table, other_columns


def read_parquet(path: Path, wanted: Wanted) -> Table:
    with _opened(path) as parquet:
        names = parquet.schema_arrow.names
        positions = locate(wanted, names, path.name)
        keys = [names[i] for i in positions]
        # Without threads: the process may soon fork its loader workers.
        table = parquet.read(list(dict.fromkeys(keys)), use_threads=False)
        columns = [table.column(key).to_pylist() for key in keys]
    chosen = dict(zip(wanted, keys, strict=True))
    return Table(path, columns, range(1, table.num_rows + 1), chosen, other_columns(names, positions))


def parquet_names(path: Path) -> list[str]:
    with _opened(path) as parquet:
        return list(parquet.schema_arrow.names)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise OnwardError(f"Reading {path.name} needs pyarrow. Install it: pip install pyarrow") from None

    with open_bounded(path) as file:
        # Parquet is read by seeking, which a gzip file cannot do.
        source = file if file.seekable() else io.BytesIO(file.read())
        try:
            yield pyarrow.parquet.ParquetFile(source)
        except (pyarrow.ArrowException, OSError, KeyError, ValueError, OverflowError) as error:
            fault, cure = f"{path} cannot be read as Parquet", "Download or write it again."
            raise QuotingError(f"{fault} ({str(error).strip()}). {cure}", f"{fault}. {cure}") from None
