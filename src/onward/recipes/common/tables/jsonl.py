"""JSON Lines: one object on each line."""

import json
import re
from pathlib import Path
from typing import Any

from onward import OnwardError
from onward.recipes.common.summaries import if_any
from onward.recipes.common.tables.columns import Wanted, locate
from onward.recipes.common.tables.files import place, read_lines
from onward.recipes.common.tables.table import Table, other_columns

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
