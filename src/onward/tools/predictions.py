"""Turns the columns that a task predicts into lines of CSV, TSV, JSONL or plain text."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.errors import OnwardError
from onward.record.jsonl import to_line

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".jsonl": None, ".txt": None}
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")
_NUMBER = re.compile(r"[-+]([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NEEDS_QUOTES = re.compile(r'["\r\n]')


class Format:
    def __init__(self, file: str) -> None:
        if (suffix := PurePath(file).suffix.lower()) not in _SEPARATORS:
            raise OnwardError(f"--out is {file}. Give a name that ends in .csv, .tsv, .jsonl or .txt.")
        self._separator = _SEPARATORS[suffix]
        self._is_plain = suffix == ".txt"

    def header(self, names: Sequence[str]) -> bytes:
        return self._line(names, names) if self._separator else b""

    def lines(self, columns: Mapping[str, Any]) -> list[bytes]:
        values = [_plain(name, column) for name, column in columns.items()]
        return [self._line(list(columns), row) for row in zip(*values, strict=True)]

    def _line(self, names: Sequence[str], row: Sequence[Any]) -> bytes:
        if self._is_plain:  # the first column alone, with a line for each example whatever it holds
            text = row[0] if isinstance(row[0], str) else _cell(row[0])
            return " ".join(text.splitlines()).encode(errors="backslashreplace") + b"\n"
        if not self._separator:
            return to_line(dict(zip(names, row, strict=True)))
        line = self._separator.join(_quoted(_cell(value), self._separator) for value in row)
        return (line or '""').encode(errors="backslashreplace") + b"\n"  # readers skip an empty line


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run it. A label such as -1 is only a number there, and so stays as it is.
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def _quoted(cell: str, separator: str) -> str:
    # In much of Europe a spreadsheet splits at semicolons, and a formula could follow one.
    is_plain = not (_NEEDS_QUOTES.search(cell) or separator in cell or (separator == "," and ";" in cell))
    return cell if is_plain else '"{}"'.format(cell.replace('"', '""'))


def _plain(column: str, value: Any) -> Any:
    """As JSON holds it, with the fewest digits that give a float32 back."""
    if isinstance(value, Tensor):
        is_narrow = value.is_floating_point() and value.dtype is not torch.float64
        value = (value.float() if is_narrow else value).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind == "f" and array.itemsize < 8:
            array = array.astype(str).astype(np.float64)
        if array.dtype.kind in "biuf":
            return array.tolist()
        value = array.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_plain(column, item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(column, item) for key, item in value.items()}
    raise OnwardError(
        f"predict() put a value of type {type(value).__name__} in the column {column!r}. "
        "Give numbers, text, or lists or dicts of them."
    )
