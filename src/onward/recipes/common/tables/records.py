"""Read the formats whose values have types: JSON, JSON Lines and Parquet. Only wanted columns are kept."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onward import OnwardError
from onward.recipes.common.files import QuotingError, format_of, open_bounded, place, read_blocks, read_lines
from onward.recipes.common.summaries import first_few, if_any
from onward.recipes.common.tables.table import Table, Wanted, count_named, id_columns, locate, other_columns

_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON allows one alone, but no tokenizer does
_CURE = "Each line must hold one whole JSON object, as pandas writes with orient='records', lines=True."
_ARRAY_CURE = "The file must hold an array of objects, as pandas writes with orient='records'."


def read_json(path: Path, wanted: Wanted, encoding: str, with_ids: bool) -> Table:
    records, unit = _records(path, wanted, encoding)
    columns: list[list[Any]] = [[] for _ in wanted]
    ids: dict[str, list[Any]] = {}
    starts: list[int] = []
    keys: list[str] = []
    others: list[str] = []
    number = 0
    for number, record in enumerate(records, 1):
        if record is None:
            continue
        if not keys or any(key not in record for key in keys):
            names = list(record)
            positions = locate(wanted, names, place(path, number, unit))
            found = id_columns(names, positions) if with_ids else {}
            ids = ids if starts else {name: [] for name in found}
            keys, others = [names[i] for i in positions], other_columns(names, [*positions, *found.values()])
            # A number counts keys in the first object only: later ones may have another order.
            wanted = dict(zip(wanted, keys, strict=True))
        starts.append(number)
        for column, key in zip(columns, keys, strict=True):
            if isinstance(record[key], str) and _SURROGATE.search(record[key]):
                raise OnwardError(
                    f"{place(path, number, unit)} has half of a character (a lone \\ud800 to \\udfff) in "
                    f"{key!r}, as when a text is cut inside an emoji. Remove it."
                )
            column.append(record[key])
        for key, column in ids.items():
            column.append(record.get(key))
    others += if_any(number - len(starts), unit, "with nothing")
    return Table(path, columns, starts, wanted, others, ids, unit)


def first_keys(path: Path, wanted: Wanted, encoding: str) -> list[str]:
    records, _ = _records(path, wanted, encoding)
    return next((list(record) for record in records if record is not None), [])


def _records(path: Path, wanted: Wanted, encoding: str) -> tuple[Iterable[dict[str, Any] | None], str]:
    """Each line's or item's object, or None for an empty one, and which of the two they are."""
    if format_of(path) == "json" and (items := _array(path, wanted, encoding)) is not None:
        for number, item in enumerate(items, 1):
            if not isinstance(item, dict | None):
                raise OnwardError(f"{place(path, number, 'item')} is not a JSON object. {_ARRAY_CURE}")
        return items, "item"
    lines = enumerate(read_lines(path, encoding), 1)
    return (_parse(path, number, line) if line.strip() else None for number, line in lines), "line"


def _array(path: Path, wanted: Wanted, encoding: str) -> list[Any] | None:
    """The items of a file that is one JSON value, also under a key such as "data". None for JSON Lines."""
    text = "".join(read_blocks(path, encoding))
    first_line = text.lstrip().partition("\n")[0].rstrip()
    may_be_lines = not first_line.startswith("[") and first_line != "{"
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if may_be_lines:
            return None
        raise OnwardError(f"{place(path, error.lineno)} {_fault(error)}. {_ARRAY_CURE}") from None
    except (RecursionError, ValueError) as error:
        raise OnwardError(f"{path} {_fault(error)}. {_ARRAY_CURE}") from None
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else None
    if count_named(wanted, list(whole)):
        return None if may_be_lines else [whole]
    arrays = [key for key, value in whole.items() if isinstance(value, list) and dict in map(type, value)]
    if len(arrays) > 1:
        fault, cure = f"{path} holds {len(arrays)} arrays of objects", "Save each as a file of its own."
        raise QuotingError(f"{fault} ({first_few(arrays)}). {cure}", f"{fault}. {cure}")
    return whole[arrays[0]] if arrays else None if may_be_lines else [whole]


def _fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"is not valid JSON ({error.msg.removesuffix(' at')} at character {error.colno})"
    return "is nested too deeply or has a number too long to read"


def _parse(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line.removesuffix("\n"))
    except (RecursionError, ValueError) as error:
        fault = _fault(error)
    else:
        if isinstance(record, dict):
            return record
        fault = "is not a JSON object"
    raise OnwardError(f"{place(path, number)} {fault}. {_CURE}")


def read_parquet(path: Path, wanted: Wanted, with_ids: bool) -> Table:
    with _opened(path) as parquet:
        names = parquet.schema_arrow.names
        positions = locate(wanted, names, path.name)
        keys = [names[i] for i in positions]
        found = id_columns(names, positions) if with_ids else {}
        # Without threads: the process may soon fork its loader workers.
        table = parquet.read(list(dict.fromkeys([*keys, *found])), use_threads=False)
        columns = [table.column(key).to_pylist() for key in keys]
        ids = {key: table.column(key).to_pylist() for key in found}
    chosen, others = dict(zip(wanted, keys, strict=True)), other_columns(names, [*positions, *found.values()])
    return Table(path, columns, range(1, table.num_rows + 1), chosen, others, ids)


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
