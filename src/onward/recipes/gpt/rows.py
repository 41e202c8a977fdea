"""The texts and label cells of a table, and which of its rows train and validate."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.checks import column_fault, structure_fault
from onward.recipes.common.rows import LabelColumn, Rows
from onward.recipes.common.tables import read_table
from onward.recipes.common.tables.table import AS_A_TABLE, plain_lines, texts_in
from onward.recipes.gpt.settings import GptSettings

# With this, scikit-learn's train_test_split gives the Story Cloze split of the paper's code.
_SPLIT_SEED = 3535999445


def read_rows(path: Path, settings: GptSettings, is_labelled: bool) -> Rows:
    texts = settings.text_columns
    is_one_text = len(texts) == 1 and not settings.choices
    if (
        is_one_text
        and not is_labelled
        and (lines := plain_lines(path, settings.encoding, settings.separator))
    ):
        return Rows(
            path, [lines], None, faults=[structure_fault(path, lines, AS_A_TABLE)], carried={"text": lines}
        )
    columns = {f"task.text[{i}]" if len(texts) > 1 else "task.text": name for i, name in enumerate(texts)}
    columns |= {f"task.choices[{i}]": name for i, name in enumerate(settings.choices)}
    wanted = columns | ({"task.label": settings.label} if is_labelled else {})
    table = read_table(path, wanted, with_ids=not is_labelled, **settings.table_options)
    parts = [[text.strip() for text in column] for column in texts_in(table, table.columns[: len(columns)])]
    if not settings.is_pair:
        joined = [" ".join(filter(None, cells)) for cells in zip(*parts[: len(texts)], strict=True)]
        parts = [joined, *parts[len(texts) :]]
    named = dict(
        zip(["task.text[0]", "task.text[1]"] if settings.is_pair else ["task.text"], parts, strict=False)
    )
    others = {f"task.choices[{i}]": cells for i, cells in enumerate(parts[len(named) :])}
    fault = column_fault(path, named, others | ({"task.label": table.columns[-1]} if is_labelled else {}))
    if not is_labelled:  # an empty row is kept, so that the answers line up with the file
        return Rows(path, parts, None, table.choice_of_columns, table.passed_over, [fault], table.carried())
    for row, cells in enumerate(zip(*parts, strict=True)):
        if not (all if settings.choices else any)(cells[bool(settings.choices) :]):
            what = "a choice" if settings.choices else "the text"
            raise OnwardError(f"{table.where(row)}: {what} is empty. Fill it in or remove the row.")
    labels = LabelColumn(path, table.columns[-1], table.where)
    return Rows(path, parts, labels, table.choice_of_columns, table.passed_over, [fault])


def split_rows(count: int, settings: GptSettings) -> dict[str, NDArray[np.int64]]:
    """The rows of the training file by split. The choice does not depend on the run's seed."""
    held_out, order = settings.valid_count(count), np.random.RandomState(_SPLIT_SEED).permutation(count)
    if count - held_out < (settings.train_size or 1):
        raise OnwardError(
            f"{settings.training_files[0]} has {count} rows, too few to validate on {held_out} and train on "
            f"{settings.train_size or 'the rest'}. Lower task.valid_size or task.train_size."
        )
    splits = {"train": order[held_out:][: settings.train_size], "valid": order[:held_out]}
    return {split: np.sort(rows) for split, rows in splits.items() if len(rows)}
