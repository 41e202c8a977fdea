"""Parquet, of which only the wanted columns are loaded."""

import gzip
import io
from pathlib import Path

from onward.errors import OnwardError
from onward.recipes.tables.columns import Wanted, locate
from onward.recipes.tables.files import open_bytes
from onward.recipes.tables.table import Table


def read_parquet(path: Path, wanted: Wanted) -> Table:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise OnwardError(f"Reading {path.name} needs pyarrow. Install it: pip install pyarrow") from None

    with open_bytes(path) as file:
        # Parquet is read by seeking, and each seek back would unpack a gzip file from its start.
        source = io.BytesIO(file.read()) if isinstance(file, gzip.GzipFile) else file
        try:
            parquet = pyarrow.parquet.ParquetFile(source)
            names = parquet.schema_arrow.names
            keys = [names[i] for i in locate(wanted, names, path.name)]
            # Without threads: the process may soon fork its loader workers.
            table = parquet.read(list(dict.fromkeys(keys)), use_threads=False)
            columns = [table.column(key).to_pylist() for key in keys]
        except (pyarrow.ArrowException, OSError, KeyError, ValueError) as error:
            raise OnwardError(
                f"{path} cannot be read as Parquet ({str(error).strip()}). Download or write it again."
            ) from None
    return Table(path, columns, range(1, table.num_rows + 1))
