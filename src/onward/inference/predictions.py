"""Turns what a task predicts into the rows of a file: CSV, TSV, JSONL, text, an array or a picture."""

import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from onward.errors import OnwardError
from onward.metrics.jsonl import to_line
from onward.trainer.callbacks.sampling import as_png

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".jsonl": None, ".txt": None}
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")
_NUMBER = re.compile(r"[-+]([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NEEDS_QUOTES = re.compile(r'["\r\n]')


class Format(ABC):
    """Encodes predictions for one kind of file. Any rank encodes rows, and rank 0 writes them in order."""

    def header(self, names: Sequence[str], total: int | None) -> bytes:
        return b""

    @abstractmethod
    def lines(self, columns: Mapping[str, Any]) -> list[bytes]: ...

    def stored(self, line: bytes) -> bytes:
        return line


def format_of(file: str) -> Format:
    suffix = PurePath(file).suffix.lower()
    if suffix not in (*_SEPARATORS, ".npy", ".png"):
        raise OnwardError(
            f"--out is {file}. Give a name that ends in .csv, .tsv, .jsonl, .txt, .npy or .png."
        )
    return _Text(suffix) if suffix in _SEPARATORS else _Array() if suffix == ".npy" else _Picture()


class _Array(Format):
    """Writes the first column as a .npy array."""

    def __init__(self) -> None:
        self._row: tuple[np.dtype[Any], tuple[int, ...]] | None = None

    def header(self, names: Sequence[str], total: int | None) -> bytes:
        if total is None:
            raise OnwardError(
                "The input is a stream, whose length is not known. Write .jsonl or .csv instead."
            )
        assert self._row
        (dtype, shape), file = self._row, io.BytesIO()
        fields = {"descr": dtype.str, "fortran_order": False, "shape": (total, *shape)}
        np.lib.format.write_array_header_1_0(file, fields)
        return file.getvalue()

    def lines(self, columns: Mapping[str, Any]) -> list[bytes]:
        name, column = next(iter(columns.items()))
        rows = _as_array(column) if isinstance(column, Tensor) else column
        row = (
            (rows.dtype, rows.shape[1:])
            if isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf"
            else None
        )
        if row is None or row != (self._row or row):
            raise OnwardError(
                f"The first column, {name!r}, is no array of numbers. Write .jsonl or .csv instead."
            )
        self._row = row
        return [each.tobytes() for each in rows]


class _Picture(_Array):
    """Writes the first column's images as a PNG grid. They are bytes, or values from 0 to 1."""

    def header(self, names: Sequence[str], total: int | None) -> bytes:
        self._file, self._name, self._total = [super().header(names, total)], names[0], total or 0
        return b""

    def stored(self, line: bytes) -> bytes:
        self._file.append(line)
        if len(self._file) <= self._total:
            return b""
        images = torch.from_numpy(np.load(io.BytesIO(b"".join(self._file))))
        if images.ndim != 4:
            raise OnwardError(f"The first column, {self._name!r}, does not hold images. Write .npy instead.")
        return as_png(self._name, images / 255 if images.dtype is torch.uint8 else images)


class _Text(Format):
    """Writes a line for each example: CSV, TSV, JSON, or the first column as plain text."""

    def __init__(self, suffix: str) -> None:
        self._separator = _SEPARATORS[suffix]
        self._is_plain = suffix == ".txt"

    def header(self, names: Sequence[str], total: int | None) -> bytes:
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


def _as_array(tensor: Tensor) -> NDArray[Any]:
    is_narrow = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return (tensor.float() if is_narrow else tensor).numpy(force=True)


def _plain(column: str, value: Any) -> Any:
    """Convert a value to what JSON can hold, with the fewest digits that give a float32 back."""
    if isinstance(value, Tensor):
        value = _as_array(value)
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
