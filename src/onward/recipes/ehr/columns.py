"""Find columns by the names that MIMIC, Synthea and Med-BERT use, and read their cells."""

import math
import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from onward import OnwardError
from onward.recipes.common.settings import listed
from onward.recipes.common.tables import Column, columns_among, read_table
from onward.recipes.common.tables.dates import read_dates
from onward.recipes.common.tables.table import Places
from onward.recipes.ehr.histories import Array
from onward.recipes.ehr.settings import EhrSettings

_ROUNDED_BY_A_SPREADSHEET = re.compile(r"\d([.,]\d+)?E\+\d+")
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?")
_Key = TypeVar("_Key", bound=Hashable)

# Synthea's STOP ends a condition and not a stay, and its ENCOUNTER often lies days from START.
_USUAL = {
    "patient": ("patient", "patient_id", "subject_id"),
    "code": ("code", "diag", "icd9_code", "icd_version icd_code", "icd_code"),
    "date": ("date", "vadate", "admittime", "start"),
    "discharge": ("discharge", "vddate", "dischtime"),
    "visit": ("visit", "visit_id", "hadm_id"),
    "order": ("order", "seq_num", "poa third_party_ind diagnosis_priority", "diagnosis_priority"),
}

Roles = Mapping[str, list[Column]]


def numbered(values: Iterable[_Key]) -> tuple[list[_Key], Array]:
    """The distinct values in order of appearance, and each value's place among them."""
    places: dict[_Key, int] = {}
    numbers = np.fromiter((places.setdefault(value, len(places)) for value in values), np.int64)
    return list(places), numbers


@dataclass(frozen=True, repr=False)
class Cells:
    """Read one column's cells as text, dates or ranks. A message names a row, and never what it holds."""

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


def find_columns(
    path: Path, settings: EhrSettings, needed: Collection[str], optional: Collection[str]
) -> Roles:
    roles = {role: listed(getattr(settings, role)) for role in (*needed, *optional)}
    open_roles = [role for role in roles if getattr(settings, role) is None]
    if open_roles and settings.header is not False:
        names = {name for role in open_roles for choice in _USUAL[role] for name in choice.split()}
        given = {column for columns in roles.values() for column in columns if isinstance(column, str)}
        present = columns_among(
            path,
            names | given,
            separator=settings.separator,
            encoding=settings.encoding,
            sheet=settings.sheet,
        )
        present -= {column.casefold() for column in given}
        for role in open_roles:
            choices = (choice.split() for choice in _USUAL[role])
            roles[role] = next((list(choice) for choice in choices if present.issuperset(choice)), [])
    for role in needed:
        if not roles[role]:
            raise missing(path, role)
    return {role: columns for role, columns in roles.items() if columns}


def missing(path: Path, role: str) -> OnwardError:
    usual = ", ".join(name for name in _USUAL.get(role, [role]) if " " not in name)
    return OnwardError(
        f"{path.name} has no {role} column under a usual name ({usual}). Set task.{role} to its name, or to "
        "its number from 0."
    )


def read_columns(path: Path, settings: EhrSettings, roles: Roles) -> dict[str, list[Cells]]:
    wanted = {
        (role, f"task.{role}" + f".{number}" * (len(columns) > 1)): column
        for role, columns in roles.items()
        for number, column in enumerate(columns)
    }
    table = read_table(
        path,
        {setting: column for (_, setting), column in wanted.items()},
        private=True,
        **settings.table_options,
    )
    found: dict[str, list[Cells]] = {role: [] for role in roles}
    for ((role, setting), column), values in zip(wanted.items(), table.columns, strict=True):
        found[role].append(Cells(values, table.where, setting, column))
    return found


def named(columns: Mapping[str, list[Cells]]) -> str:
    """Gives "patient = subject_id, code = column 3"."""
    return ", ".join(
        f"{role} = " + " + ".join("column " * isinstance(c.column, int) + str(c.column) for c in parts)
        for role, parts in columns.items()
    )
