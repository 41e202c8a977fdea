"""A table's texts and label cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.errors import OnwardError
from onward.recipes.labels import LabelColumn
from onward.recipes.tables import read_table
from onward.recipes.tables.settings import Column
from onward.recipes.tables.texts import plain_lines, texts_in


@dataclass(frozen=True)
class Rows:
    texts: list[list[str]]
    """One column, or two for sentence pairs."""
    labels: LabelColumn


def read_rows(path: Path, text: Sequence[Column], label: Column, **layout: Any) -> Rows:
    """`layout` holds the options of `read_table`."""
    columns = {**_by_setting(text), "task.label": label}
    are_defaults = list(columns.values()) == ["text", "label"]
    table = read_table(path, columns, headerless=_text_then_label_numbers if are_defaults else None, **layout)
    *text_cells, label_cells = table.columns
    texts = texts_in(table, text_cells)
    for row, parts in enumerate(zip(*texts, strict=True)):
        # One half of a pair may be empty: not every text has a context.
        if not any(part.strip() for part in parts):
            raise OnwardError(f"{table.where(row)}: the text is empty. Fill it in or remove the row.")
    return Rows(texts, LabelColumn(path, label_cells, table.where))


def read_texts(path: Path, text: Sequence[Column], **layout: Any) -> list[list[str]]:
    """The texts to predict for. An empty one is kept, so that the answers line up with the file's rows."""
    if len(text) == 1 and (lines := plain_lines(path, layout["encoding"], layout["separator"])):
        return [lines]

    def first_column(first_row: list[str]) -> tuple[int] | None:
        is_alone = layout["header"] is False and len(first_row) == 1
        return (0,) if len(text) == 1 and (is_alone or _text_then_label_numbers(first_row)) else None

    table = read_table(path, _by_setting(text), headerless=first_column, **layout)
    return texts_in(table, table.columns)


def _by_setting(text: Sequence[Column]) -> dict[str, Column]:
    return dict(zip(["task.text"] if len(text) == 1 else ["task.text[0]", "task.text[1]"], text, strict=True))


def _text_then_label_numbers(first_row: list[str]) -> tuple[int, int] | None:
    """The layout of GoEmotions, which has no header."""
    has_labels = len(first_row) >= 2 and re.fullmatch(r" *\d+( *, *\d+)* *", first_row[1])
    return (0, 1) if has_labels and not first_row[0].strip().isdigit() else None
