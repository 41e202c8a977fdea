"""From labels to class ids.

The classes are the lines of the label file if there is one, else the labels of the training data, unless a
groups file joins them into fewer.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.checks import ENOUGH_ROWS
from onward.recipes.common.files import read_lines
from onward.recipes.common.rows import (
    WHOLE_NUMBER,
    LabelColumn,
    check_commas_join_labels,
    names_in,
    spell,
    split_cells,
)
from onward.recipes.common.stored import reading_saved
from onward.recipes.common.summaries import first_few
from onward.recipes.common.tables.table import fold, lines_of
from onward.toolkit import ReadFile, suggestion

Targets = NDArray[Any]
"""Class ids, a boolean table of rows by classes, or standardised numbers."""

_FILE = "classes.json"
_HEADING = re.compile(r"(labels?|class(es)?|category|categories)([ _]?names?)?")

_GROUPS_FORMAT = 'task.groups should be JSON like {"positive": ["joy", "love"], "negative": ["anger"]}.'


@dataclass(frozen=True)
class Classes:
    """The classes of a task, and the way from label cells to their ids."""

    labels: list[str]
    """As the data names them."""
    multi_label: bool
    file: Path | None
    groups: dict[str, list[int]] | None = None
    """Each class with the ids of its labels, where labels and classes are not the same."""

    @classmethod
    def find(cls, training: LabelColumn, file: Path | None, multi_label: bool | None, encoding: str) -> Self:
        listed = _read_names(file, encoding) if file else []
        rows = split_cells(training, listed, at_commas=multi_label is not False)
        if multi_label is None:
            multi_label = any(len(labels) > 1 for labels in rows)
            if multi_label and not listed:
                check_commas_join_labels(training, rows)
        names = listed or names_in(training, rows)
        if len(names) == 1 and not multi_label:
            raise OnwardError(
                f"{file or training.path} has only one label, {names[0]!r}. It takes two or more."
            )
        return cls(names, multi_label, file)

    @classmethod
    def reopen(cls, folder: Path) -> Self:
        with reading_saved("classes"):
            saved = json.loads((folder / _FILE).read_bytes())
            file = Path(saved["file"]) if saved["file"] else None
            return cls(list(saved["labels"]), saved["multi_label"], file, saved["groups"])

    def export(self, folder: Path) -> None:
        saved = {"labels": self.labels, "multi_label": self.multi_label, "groups": self.groups}
        (folder / _FILE).write_text(json.dumps(saved | {"file": self.file and self.file.name}, indent=2))

    def grouped(self, path: Path, encoding: str) -> Self:
        def label_id(member: Any) -> int:
            return self._id(spell(member), lambda: str(path))

        groups = _read_groups(path, encoding, self.labels, label_id)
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
            for row, labels in enumerate(split_cells(column, self.labels, at_commas))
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

    def spelt(self, target: Any) -> list[str]:
        """The classes in one row of `Targets`."""
        return list(compress(self.names, target)) if self.multi_label else [self.names[target]]

    def details(self, targets: Targets) -> dict[str, str]:
        """For a split's summary: "2 (cat 40, dog 38)"."""
        each = (f"{name} {count:,}" for name, count in zip(self.names, self.counts(targets), strict=True))
        several = ", any number to a row" * self.multi_label
        return {"classes": f"{len(self.names):,} ({first_few(each)}){several}"}

    def fault(self, path: Path, targets: Targets) -> str | None:
        """What looks like a mistake in the training data's classes."""
        counts = self.counts(targets)
        if self.file and _HEADING.fullmatch(fold(self.labels[0])) and not counts.all():
            return (
                f"{self.file} begins with {self.labels[0]!r}, which looks like a header. It would be a "
                "class, and move the numbers of all others by one. Remove that line."
            )
        folded = set(map(fold, self.labels))
        if not self.file and (
            twin := next((n for n in self.labels if n[-1] == "." and fold(n[:-1]) in folded), None)
        ):
            return (
                f"{path} has the labels {twin!r} and {twin[:-1]!r}, which would be two classes. Correct one."
            )
        if len(targets) >= ENOUGH_ROWS and not self.multi_label and np.count_nonzero(counts) == 1:
            return (
                f"Every row of {path} has the class {self.names[counts.argmax()]!r}. "
                "Check that task.label names the right column."
            )
        return None

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Every spelling that stands for a label. Later entries win."""
        ids: dict[str, int] = {}
        # Where the names are numbers themselves (1 to 5 stars), a number cannot also be a line number.
        if self.file and not any(WHOLE_NUMBER.fullmatch(name) for name in self.labels):
            ids |= {str(index): index for index in range(len(self.labels))}
        if len(self.labels) == 2 and (self.file or self.labels == ["0", "1"]):
            ids |= {"false": 0, "true": 1}
        ids |= {fold(name): index for index, name in enumerate(self.labels)}
        return ids | {name: index for index, name in enumerate(self.labels)}

    def _id(self, label: str, where: Callable[[], str]) -> int:
        for spelling in (label, fold(label)):
            if spelling in self._ids:
                return self._ids[spelling]
        hint = suggestion(label, self.labels)
        if self.file is None:
            raise OnwardError(
                f"{where()}: the label {label!r} is not in the training data. {hint} "
                "If it is a class of its own, list all classes in a file and give it as task.labels."
            )
        if WHOLE_NUMBER.fullmatch(label) and "0" in self._ids and "0" not in self.labels:
            hint = f"Its lines are numbered from 0 to {len(self.labels) - 1}."
        raise OnwardError(f"{where()}: the label {label!r} is not in {self.file}. {hint}")


def class_names(read: ReadFile) -> list[str] | None:
    """The classes of a saved model, ours or one of transformers, without their letter case."""
    if content := read(_FILE):
        saved = json.loads(content)
        return [fold(name) for name in saved["groups"] or saved["labels"]]
    by_id = json.loads(read("config.json") or "{}").get("id2label") or {}
    names = [fold(str(by_id[number])) for number in sorted(by_id, key=int)]
    return None if names == [f"label_{number}" for number in range(len(names))] else names


def _read_names(file: Path, encoding: str) -> list[str]:
    lines = lines_of(file, encoding) or [""]
    names: dict[str, int] = {}
    for line, name in enumerate(map(spell, lines), start=1):
        if not name:
            raise OnwardError(f"{file}, line {line} is empty. task.labels should hold one label a line.")
        if name in names:
            raise OnwardError(f"{file}, line {line}: {name!r} is already on line {names[name]}. Remove one.")
        names[name] = line
    return list(names)


def _read_groups(
    path: Path, encoding: str, labels: list[str], label_id: Callable[[Any], int]
) -> dict[str, list[int]]:
    """Each class with the ids of its labels: the file's groups, then each label that is in none of them."""
    groups: dict[str, list[int]] = {}
    home: dict[int, str] = {}
    for name, members in _read_json(path, encoding).items():
        if not name.strip() or not isinstance(members, list) or not members:
            raise OnwardError(
                f"{path}: the group {name!r} needs a name and a list of labels. {_GROUPS_FORMAT}"
            )
        groups[name] = [label_id(member) for member in members]
        for label in groups[name]:
            if home.setdefault(label, name) != name:
                raise OnwardError(
                    f"{path}: {labels[label]!r} is in both {home[label]!r} and {name!r}. Remove it from one."
                )
    apart = {name: [label] for label, name in enumerate(labels) if label not in home}
    if clash := next((name for name in apart if name in groups), None):
        raise OnwardError(
            f"{path}: the group {clash!r} has the name of a label that is in no group. "
            "Add that label to a group, or rename the group."
        )
    return groups | apart


def _read_json(path: Path, encoding: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, uses in Counter(name for name, _ in pairs).items():
            if uses > 1:
                raise OnwardError(f"{path}: the group {name!r} is there {uses} times. Join the lists.")
        return dict(pairs)

    try:
        groups = json.loads("".join(read_lines(path, encoding)), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise OnwardError(f"{path}, line {error.lineno}: {error.msg}. {_GROUPS_FORMAT}") from error
    except (ValueError, RecursionError) as error:
        raise OnwardError(
            f"{path} is nested too deeply or has a number too long to read. {_GROUPS_FORMAT}"
        ) from error
    if not isinstance(groups, dict) or not groups:
        raise OnwardError(f"{path} holds no groups. {_GROUPS_FORMAT}")
    return groups
