"""A table's texts and label cells."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onward import OnwardError
from onward.recipes.common.checks import column_fault, structure_fault
from onward.recipes.common.rows import LabelColumn, Rows
from onward.recipes.common.tables import Column, read_table
from onward.recipes.common.tables.table import AS_A_TABLE, plain_lines, texts_in

_LABEL_NUMBERS = re.compile(r" *\d+( *, *\d+)* *")
_ID = re.compile(r" *[!-~]{1,64} *")


def read_rows(path: Path, text: Sequence[Column], label: Column, **layout: Any) -> Rows:
    """`layout` holds the options of `read_table`."""
    faults = []

    def first_two_columns(rows: list[list[str]]) -> tuple[int, int] | None:
        if [*text, label] != ["text", "label"] or not _is_text_then_label_numbers(rows[0]):
            return None
        faults.append(_layout_fault(path, rows, "task.text=N and task.label=N"))
        return 0, 1

    settings = _by_setting(text)
    table = read_table(path, {**settings, "task.label": label}, headerless=first_two_columns, **layout)
    *text_cells, label_cells = table.columns
    texts = texts_in(table, text_cells)
    for row, parts in enumerate(zip(*texts, strict=True)):
        # One half of a pair may be empty: not every text has a context.
        if not any(part.strip() for part in parts):
            raise OnwardError(f"{table.where(row)}: the text is empty. Fill it in or remove the row.")
    faults.append(column_fault(path, dict(zip(settings, texts, strict=True)), {"task.label": label_cells}))
    labels = LabelColumn(path, label_cells, table.where)
    return Rows(path, texts, labels, table.choice_of_columns, table.passed_over, faults)


def read_texts(path: Path, text: Sequence[Column], **layout: Any) -> Rows:
    """The texts to predict for. An empty one is kept, so that the answers line up with the file's rows."""
    if len(text) == 1 and (lines := plain_lines(path, layout["encoding"], layout["separator"])):
        return Rows(path, [lines], faults=[structure_fault(path, lines, AS_A_TABLE)], carried={"text": lines})
    faults = []

    def first_column(rows: list[list[str]]) -> tuple[int] | None:
        is_alone = layout["header"] is False and len(rows[0]) == 1
        if len(text) > 1 or not (is_alone or _is_text_then_label_numbers(rows[0])):
            return None
        faults.append(_layout_fault(path, rows, "task.text=N"))
        return (0,)

    settings = _by_setting(text)
    table = read_table(path, settings, headerless=first_column, with_ids=True, **layout)
    texts = texts_in(table, table.columns)
    faults.append(column_fault(path, dict(zip(settings, texts, strict=True)), {}))
    return Rows(path, texts, None, table.choice_of_columns, table.passed_over, faults, table.carried())


def _by_setting(text: Sequence[Column]) -> dict[str, Column]:
    return dict(zip(["task.text"] if len(text) == 1 else ["task.text[0]", "task.text[1]"], text, strict=True))


def _is_text_then_label_numbers(row: list[str]) -> bool:
    """The layout of GoEmotions, which has no header."""
    return len(row) >= 2 and bool(_LABEL_NUMBERS.fullmatch(row[1])) and not row[0].strip().isdigit()


def _layout_fault(path: Path, rows: list[list[str]], cure: str) -> str | None:
    """That layout is certain only if the further columns are ids, and the first is not like them."""
    first, *others = (
        [cell for row in rows for cell in row[i : i + 1] if cell.strip()] for i in range(len(rows[0]))
    )
    further = [cells for cells in others[1:] if cells]
    if not further or (all(map(_are_ids, further)) and not all(map(_ID.fullmatch, first))):
        return None
    shown = ", ".join(f"{i} ({cell[:30]!r})" for i, cell in enumerate(rows[0][:10]))
    return (
        f"{path} has no header, and it is not evident which column is which. Its columns are {shown}. "
        f"Give their numbers as {cure}."
    )


def _are_ids(cells: list[str]) -> bool:
    return all(map(_ID.fullmatch, cells)) and len(set(cells)) >= 0.9 * len(cells)
