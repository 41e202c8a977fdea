"""One column's cells as text, dates or ranks. A message names a row, and never what it holds."""

import math
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from onward import OnwardError
from onward.recipes.common.tables import Places
from onward.recipes.common.tables.dates import read_dates
from onward.recipes.ehr.histories import Array

_ROUNDED_BY_A_SPREADSHEET = re.compile(r"\d([.,]\d+)?E\+\d+")
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?")
_Key = TypeVar("_Key", bound=Hashable)


def numbered(values: Iterable[_Key]) -> tuple[list[_Key], Array]:
    """The distinct values in order of appearance, and each value's place among them."""
    places: dict[_Key, int] = {}
    numbers = np.fromiter((places.setdefault(value, len(places)) for value in values), np.int64)
    return list(places), numbers


@dataclass(frozen=True, repr=False)
class Cells:
    values: Sequence[Any]
    where: Places
    setting: str
    column: str | int

    def fault(self, row: Any, words: str) -> OnwardError:
        return OnwardError(f"{self.where(int(row))}: {self.setting} {words}")

    def texts(self) -> list[str]:
        """As written, without the spaces around it. A missing value is empty."""
        return [value.strip() if type(value) is str else text_of(value) for value in self.values]

    def ids(self) -> list[str]:
        for row, value in enumerate(self.values):
            if type(value) is float and abs(value) >= 2**53:
                raise self.fault(row, "has lost digits as a float. Store that column as text.")
        texts = self._unrounded(self.texts())
        if "" in texts:
            raise self.fault(texts.index(""), "is empty. Fill it in, or remove the row.")
        return texts

    def codes(self) -> list[str]:
        for row, value in enumerate(self.values):
            if type(value) not in (str, bytes, int) and text_of(value):
                raise self.fault(
                    row, "is not stored as text, so 250.00 could not be told from 250.0. Store codes as text."
                )
        return self._unrounded(self.texts())

    def dates(self, form: str | None) -> Array:
        return read_dates(self.values, self.where, self.setting, form)

    def ranks(self, by_text: bool) -> Array:
        """What sorts the cells: numbers by value, then texts, then empty ones. Texts may keep their order."""
        distinct, numbers = numbered(self.texts())
        keys = [(_number(text), not text, text) for text in distinct]
        if not by_text and any(math.isinf(number) for number, *_ in keys):
            return numbers
        return np.asarray(np.argsort(sorted(range(len(keys)), key=keys.__getitem__))[numbers])

    def _unrounded(self, texts: list[str]) -> list[str]:
        for row, text in enumerate(texts):
            if "E+" in text and _ROUNDED_BY_A_SPREADSHEET.fullmatch(text):
                raise self.fault(row, "has lost digits in a spreadsheet. Export that column as text.")
        return texts


def _number(text: str) -> float:
    return float(text) if _NUMBER.fullmatch(text) else math.inf


def text_of(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):  # as Impala and Hive write Parquet's text
        return value.decode(errors="backslashreplace").strip()
    # pandas turns whole numbers into floats in a column with a gap.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
