"""Read the formats whose values have types: JSON Lines, and Parquet. Only the wanted columns are kept."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onward import OnwardError
from onward.recipes.common.files import QuotingError, open_bounded, place, read_lines
from onward.recipes.common.summaries import if_any
from onward.recipes.common.tables.table import Table, Wanted, locate, other_columns

_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON allows one alone, but no tokenizer does
_CURE = "Each line must hold one whole JSON object, as pandas writes with orient='records', lines=True."


def read_jsonl(path: Path, wanted: Wanted, encoding: str) -> Table:
    columns: list[list[Any]] = [[] for _ in wanted]
    starts = []
    keys: list[str] = []
    others: list[str] = []
    number = 0
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        record = _parse(path, number, line)
        if not keys or any(key not in record for key in keys):
            names = list(record)
            positions = locate(wanted, names, place(path, number))
            keys, others = [names[i] for i in positions], other_columns(names, positions)
            # A number counts keys in the first object only: later ones may have another order.
            wanted = dict(zip(wanted, keys, strict=True))
        starts.append(number)
        for column, key in zip(columns, keys, strict=True):
            if isinstance(record[key], str) and _SURROGATE.search(record[key]):
                raise OnwardError(
                    f"{place(path, number)} has half of a character (a lone \\ud800 to \\udfff) in {key!r}, "
                    "as when a text is cut inside an emoji. Remove it."
                )
            column.append(record[key])
    return Table(path, columns, starts, wanted, others + if_any(number - len(starts), "line", "with nothing"))


def first_keys(path: Path, encoding: str) -> list[str]:
    lines = enumerate(read_lines(path, encoding), 1)
    return next((list(_parse(path, number, line)) for number, line in lines if line.strip()), [])


def _parse(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        fault = f"is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    except (RecursionError, ValueError):
        fault = "is nested too deeply or has a number too long to read"
    else:
        if isinstance(record, dict):
            return record
        fault = "is not a JSON object"
    raise OnwardError(f"{place(path, number)} {fault}. {_CURE}")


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
