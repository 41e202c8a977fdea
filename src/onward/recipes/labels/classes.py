"""From label cells to class ids.

A cell holds a name, a number or a boolean, or several of them, joined by commas or in a list. The classes
are the lines of the label file if there is one, else the labels of the training data, unless a groups
file joins them into fewer.
"""

import ast
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onward.errors import OnwardError, suggestion
from onward.recipes.labels.groups import read_groups

Targets = NDArray[np.int64] | NDArray[np.bool_]

_FILE = "classes.json"
_WHOLE_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]*)(\.0*)?")
_FRACTION = re.compile(r"[+-]?[0-9]*\.[0-9]+")


@dataclass(frozen=True)
class LabelColumn:
    path: Path
    cells: Sequence[Any]
    where: Callable[[int], str]
    """Names a row's file and line."""


@dataclass(frozen=True)
class Classes:
    labels: list[str]
    """As the data names them."""
    multi_label: bool
    file: Path | None
    groups: dict[str, list[int]] | None = None
    """Each class with the ids of its labels, where labels and classes are not the same."""

    @classmethod
    def find(cls, training: LabelColumn, file: Path | None, multi_label: bool | None) -> Self:
        listed = _read_names(file) if file else []
        rows = _split_cells(training, listed, at_commas=multi_label is not False)
        if multi_label is None:
            multi_label = any(len(labels) > 1 for labels in rows)
            if multi_label and not listed:
                _check_commas_join_labels(training, rows)
        names = listed or _names_in(training, rows)
        if len(names) == 1 and not multi_label:
            raise OnwardError(
                f"{file or training.path} has only one label, {names[0]!r}. It takes two or more."
            )
        return cls(names, multi_label, file)

    @classmethod
    def reopen(cls, folder: Path) -> Self:
        try:
            saved = json.loads((folder / _FILE).read_bytes())
            file = Path(saved["file"]) if saved["file"] else None
            return cls(list(saved["labels"]), saved["multi_label"], file, saved["groups"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise OnwardError(
                f"The classes that were saved with the model cannot be read: {error}. "
                "Resume the run, which writes them again, and export it anew."
            ) from error

    def export(self, folder: Path) -> None:
        saved = {"labels": self.labels, "multi_label": self.multi_label, "groups": self.groups}
        (folder / _FILE).write_text(json.dumps(saved | {"file": self.file and self.file.name}, indent=2))

    def grouped(self, path: Path) -> Self:
        groups = read_groups(path, self.labels, lambda member: self._id(_spell(member), lambda: str(path)))
        if len(groups) == 1 and not self.multi_label:
            raise OnwardError(f"{path} puts every label in one group. It takes two or more.")
        return replace(self, groups=groups)

    @cached_property
    def names(self) -> list[str]:
        return list(self.groups or self.labels)

    def targets(self, column: LabelColumn, other_cure: str = "") -> Targets:
        """A class id per row, or for multi-label a boolean table of rows by classes."""
        at_commas = self.multi_label or not any("," in name for name in self.labels)
        ids = [
            {self._id(label, partial(column.where, row)) for label in labels}
            for row, labels in enumerate(_split_cells(column, self.labels, at_commas))
        ]
        if self.groups:
            home = {label: index for index, group in enumerate(self.groups.values()) for label in group}
            ids = [{home[label] for label in present} for present in ids]
        if self.multi_label:
            table = np.zeros((len(ids), len(self.names)), dtype=np.bool_)
            for row, present in enumerate(ids):
                table[row, list(present)] = True
            return table
        for row, present in enumerate(ids):
            if len(present) != 1:
                found = f"there are {len(present)} labels" if present else "the label is empty"
                raise OnwardError(
                    f"{column.where(row)}: {found}, but single-label classification needs exactly one. "
                    f"Correct the row{other_cure}."
                )
        return np.array([present.pop() for present in ids], dtype=np.int64)

    def counts(self, targets: Targets) -> NDArray[np.int64]:
        """How many examples each class has."""
        return np.bincount(targets.nonzero()[1] if self.multi_label else targets, minlength=len(self.names))

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Every spelling that stands for a label. Later entries win."""
        ids: dict[str, int] = {}
        # Where the names are numbers themselves (1 to 5 stars), a number cannot also be a line number.
        if self.file and not any(_WHOLE_NUMBER.fullmatch(name) for name in self.labels):
            ids |= {str(index): index for index in range(len(self.labels))}
        if len(self.labels) == 2 and (self.file or self.labels == ["0", "1"]):
            ids |= {"false": 0, "true": 1}
        ids |= {name.casefold(): index for index, name in enumerate(self.labels)}
        return ids | {name: index for index, name in enumerate(self.labels)}

    def _id(self, label: str, where: Callable[[], str]) -> int:
        for spelling in (label, label.casefold()):
            if spelling in self._ids:
                return self._ids[spelling]
        hint = suggestion(label, self.labels)
        if self.file is None:
            raise OnwardError(
                f"{where()}: the label {label!r} is not in the training data. {hint} "
                "If it is a class of its own, list all classes in a file and give it as task.labels."
            )
        if _WHOLE_NUMBER.fullmatch(label) and "0" in self._ids and "0" not in self.labels:
            hint = f"Its lines are numbered from 0 to {len(self.labels) - 1}."
        raise OnwardError(f"{where()}: the label {label!r} is not in {self.file}. {hint}")


def _read_names(file: Path) -> list[str]:
    try:
        lines = file.read_text(encoding="utf-8-sig").rstrip().split("\n")
    except OSError as error:
        raise OnwardError(f"task.labels: cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise OnwardError(
            f"task.labels: {file} is not UTF-8 text. It should hold one label a line."
        ) from error
    names: dict[str, int] = {}
    for line, name in enumerate(map(_spell, lines), start=1):
        if not name:
            raise OnwardError(f"{file}, line {line} is empty. task.labels should hold one label a line.")
        if name in names:
            raise OnwardError(f"{file}, line {line}: {name!r} is already on line {names[name]}. Remove one.")
        names[name] = line
    return list(names)


def _spell(value: Any) -> str:
    """One spelling for 1, 1.0 and " 1", and the empty string for a missing value."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = str(value).strip()
    return str(int(text.partition(".")[0])) if _WHOLE_NUMBER.fullmatch(text) else text


def _split_cells(column: LabelColumn, names: list[str], at_commas: bool) -> list[list[str]]:
    whole = {name.casefold() for name in names}
    rows = []
    for row, cell in enumerate(column.cells):
        if isinstance(cell, str) and cell.strip().casefold() not in whole:
            cell = _split_text(cell.strip(), at_commas)
        values = cell if isinstance(cell, list | tuple) else [cell]
        if any(isinstance(value, dict | list | bytes) for value in values):
            raise OnwardError(f"{column.where(row)}: {cell!r} is not a label or a list of labels.")
        labels = [label for label in map(_spell, values) if label]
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
        with suppress(ValueError, SyntaxError, TypeError):
            return list(ast.literal_eval(re.sub(r"(?<=['\"])\s+(?=['\"])", ",", text)))
        if re.fullmatch(r"[0-9\s]+", text[1:-1]):
            return text[1:-1].split()
    return text.split(",") if at_commas else [text]


def _check_commas_join_labels(column: LabelColumn, rows: list[list[str]]) -> None:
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


def _names_in(column: LabelColumn, rows: list[list[str]]) -> list[str]:
    """Numbers by value, then names alphabetically, each in its commonest letter case."""
    uses = Counter(label for labels in rows for label in labels)
    if fraction := next(filter(_FRACTION.fullmatch, uses), None):
        row = next(row for row, labels in enumerate(rows) if fraction in labels)
        raise OnwardError(
            f"{column.where(row)}: the label {fraction} looks like a score, and only classes are learnt. "
            "If it is a class, list all classes in a file and give it as task.labels."
        )
    if len(rows) >= 50 and len(uses) >= len(rows) and max(uses.values()) == 1:
        raise OnwardError(
            f"No two rows of {column.path} share a label. Does task.label name the right column?"
        )
    commonest_last = sorted(uses, key=lambda label: (uses[label], label))
    names = {label.casefold(): label for label in commonest_last}.values()
    return sorted(
        names, key=lambda name: (int(name) if _WHOLE_NUMBER.fullmatch(name) else math.inf, name.casefold())
    )
