"""A table's rows and their labels: one spelling for each label, and a refusal where a cell is ambiguous.

A label cell holds a name, a number or a boolean, or several of them, joined by commas or in a list.
"""

import ast
import math
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onward import OnwardError
from onward.recipes.common.tables.table import fold

WHOLE_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]{0,99})(\.0*)?")
MAX_CELL = 100_000  # characters

_FRACTION = re.compile(r"[+-]?[0-9]*\.[0-9]+")


@dataclass(frozen=True)
class LabelColumn:
    """The label cells of one table, as they were read."""

    path: Path
    cells: Sequence[Any]
    where: Callable[[int], str]
    """Names a row's file and line."""


@dataclass(frozen=True)
class Rows:
    """The texts and label cells of a table, with what its reader passed over and found wrong."""

    path: Path
    texts: list[list[str]]
    """A column for each: the text, or the two of a pair, and then any choices."""
    labels: LabelColumn | None = None
    columns: str = ""
    passed_over: Sequence[str] = ()
    faults: Sequence[str | None] = ()
    carried: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The columns that tell which row a prediction is for."""

    def take(self, rows: Sequence[int]) -> "Rows":
        assert self.labels
        cells, where = self.labels.cells, self.labels.where
        labels = LabelColumn(self.path, [cells[row] for row in rows], lambda row: where(rows[row]))
        return replace(self, texts=[[column[row] for row in rows] for column in self.texts], labels=labels)

    def describe(self, row: int, classes: Sequence[str]) -> str:
        """Give a row for people to read: "train.tsv, line 12: joy, love: What a day"."""
        text = " | ".join(column[row] for column in self.texts)
        if not self.labels:
            return text
        return f"{self.labels.where(row)}: {', '.join(classes) or '(no label)'}: {text}"


def spell(value: Any) -> str:
    """One spelling for 1, 1.0 and " 1", and the empty string for a missing value."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = str(value).strip()
    return str(int(text.partition(".")[0])) if WHOLE_NUMBER.fullmatch(text) else text


def split_cells(column: LabelColumn, names: list[str], at_commas: bool) -> list[list[str]]:
    whole = {fold(name) for name in names}
    rows = []
    for row, cell in enumerate(column.cells):
        if isinstance(cell, str) and len(cell) > MAX_CELL:
            raise OnwardError(
                f"{column.where(row)}: the label is longer than the limit of {MAX_CELL:,} characters. "
                "Does task.label name the right column?"
            )
        if isinstance(cell, str) and fold(cell) not in whole:
            cell = _split_text(cell.strip(), at_commas)
        values = cell if isinstance(cell, list | tuple) else [cell]
        if any(isinstance(value, dict | list | bytes) for value in values):
            raise OnwardError(
                f"{column.where(row)}: {reprlib.repr(cell)} is not a label or a list of labels."
            )
        labels = [label for label in map(spell, values) if label]
        if len(labels) > len(set(labels)) and set(labels) <= {"0", "1", "True", "False"}:
            raise OnwardError(
                f"{column.where(row)}: {column.cells[row]!r} looks like one flag per class. "
                "List the labels that apply instead: [0, 2] for [1, 0, 1]."
            )
        rows.append(labels)
    if not any(rows):
        raise OnwardError(f"{column.path} has no labels: the column that task.label names is empty.")
    return rows


def _split_text(text: str, at_commas: bool) -> list[Any]:
    if text.startswith("[") and text.endswith("]"):
        # A list written into a CSV cell: ['joy', 'love'], or NumPy's ['joy' 'love'] and [3 17].
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(ast.literal_eval(re.sub(r"(?<=['\"])\s+(?=['\"])", ",", text)))
        if re.fullmatch(r"[0-9\s]+", text[1:-1]):
            return text[1:-1].split()
    return text.split(",") if at_commas else [text]


def check_commas_join_labels(column: LabelColumn, rows: list[list[str]]) -> None:
    """A cell such as "Arts, Culture" may well be one label, if its parts never turn up elsewhere."""
    uses = Counter(label for labels in set(map(tuple, rows)) for label in labels)
    joined = [row for row, labels in enumerate(rows) if len(labels) > 1]
    cell = column.cells[joined[0]]
    is_list = not isinstance(cell, str) or cell.lstrip().startswith("[")
    if not is_list and all(uses[label] == 1 for row in joined for label in rows[row]):
        raise OnwardError(
            f"{column.where(joined[0])}: {cell!r} could be several labels or one with a comma in it. "
            "Set task.multi_label=true for several, or task.multi_label=false for one."
        )


def names_in(column: LabelColumn, rows: list[list[str]]) -> list[str]:
    """Numbers by value, then names alphabetically, each in its commonest spelling."""
    uses = Counter(label for labels in rows for label in labels)
    _require_classes(column, rows, uses)
    commonest_last = sorted(uses, key=lambda label: (uses[label], label))
    names = {fold(label): label for label in commonest_last}.values()
    return sorted(
        names, key=lambda name: (int(name) if WHOLE_NUMBER.fullmatch(name) else math.inf, fold(name))
    )


def _require_classes(column: LabelColumn, rows: list[list[str]], uses: Counter[str]) -> None:
    """Scores, ids and lists joined by another mark would each become a class unnoticed."""
    for label in uses:
        parts = [part.strip() for part in re.split("[;|]", label)]
        if _FRACTION.fullmatch(label):
            fault = f"the label {label} looks like a score. To predict scores, set task.regression=true"
        elif len(parts) > 1 and all(part in uses for part in parts):
            fault = f"{label!r} looks like several labels, which must be joined by commas"
        else:
            continue
        row = next(row for row, labels in enumerate(rows) if label in labels)
        raise OnwardError(
            f"{column.where(row)}: {fault}. "
            "If it is a class, list all classes in a file and give it as task.labels."
        )
    if len(rows) >= 50 and len(uses) >= len(rows) and max(uses.values()) == 1:
        raise OnwardError(
            f"No two rows of {column.path} share a label. Does task.label name the right column?"
            + " To predict a number, set task.regression=true." * all(map(WHOLE_NUMBER.fullmatch, uses))
        )
