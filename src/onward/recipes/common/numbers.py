"""A column of labels as numbers, with a decimal point or a decimal comma. An ambiguous one is refused."""

import math
import re
import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.rows import LabelColumn, spell

_MOST_NUMBERED_CLASSES = 20
_IGNORED = re.compile(r"^\s*[$€£¥]?\s*|\s*[$€£¥]?\s*$|(?<=^-)[$€£¥]|(?<=\d)[ '\u00a0\u202f](?=\d{3}(?!\d))")
_NUMBER = r"[-+]?(?=[.,]?\d)(\d*|[1-9]\d{{0,2}}([{0}]\d{{3}})+)([{1}]\d*)?([eE][-+]?\d+)?"
_STYLES = {marks: re.compile(_NUMBER.format(*marks), re.ASCII) for marks in (",.", ".,")}
"""By the mark between thousands and the mark before decimals."""
_CURE = "Write the numbers with a decimal point, and with no mark between thousands."


def read_numbers(column: LabelColumn) -> NDArray[np.float64]:
    readings = np.array([_readings(cell) for cell in column.cells])
    fits = np.isfinite(readings)

    def shown(row: Any) -> str:
        return f"{column.where(int(row))}: the label {reprlib.repr(column.cells[row])}"

    if not fits.any(axis=1).all():
        raise OnwardError(
            f"{shown(fits.any(axis=1).argmin())} is not a number, and task.regression needs one in every "
            "row. Correct or remove the row."
        )
    by_point, by_comma = fits.all(axis=0)
    if not (by_point or by_comma):
        comma, point = fits.argmin(axis=0)
        raise OnwardError(f"{shown(comma)} has a decimal comma, but {shown(point)} has not. {_CURE}")
    differs = readings[:, 0] != readings[:, 1]
    # 2.500 is taken as written, unless it stands among numbers such as 950.
    is_doubtful = any("," in str(cell) for cell in column.cells) or (abs(readings[~differs, 0]) >= 100).any()
    if by_point and by_comma and differs.any() and is_doubtful:
        one, other = readings[row := differs.argmax()]
        raise OnwardError(f"{shown(row)} may be {one:g} or {other:g}, and no other row tells. {_CURE}")
    return readings[:, 0 if by_point else 1]


def numbers_fault(column: LabelColumn) -> str | None:
    """For labels that are about to become classes. A comma as in 4,27 joins two labels."""
    distinct = set(map(spell, column.cells))
    if len(distinct) <= _MOST_NUMBERED_CLASSES or any(math.isnan(_readings(each)[0]) for each in distinct):
        return None
    return (
        f"The labels of {column.path} are {len(distinct):,} different numbers, which may be amounts or the "
        "names of classes. Set task.regression=true to predict an amount, or task.regression=false to make "
        "a class of each."
    )


def total_fault(column: LabelColumn) -> str | None:
    """For the labels of regression, where a spreadsheet's last row would be a huge outlier."""
    *others, last = read_numbers(column).tolist()
    is_sum = math.isclose(last, sum(others), rel_tol=1e-4)
    if not (is_sum and abs(last) > max(map(abs, others), default=math.inf)):
        return None
    return f"{column.where(len(others))}: the label is the sum of all above it. Remove a row of totals."


def _readings(cell: Any) -> list[float]:
    """The value in each style, or NaN."""
    if not isinstance(cell, str):
        cell = spell(cell)
        return [float(cell) if _STYLES[",."].fullmatch(cell) else math.nan] * 2
    text = _IGNORED.sub("", cell.replace("\u2212", "-"))
    return [
        float(text.replace(marks[0], "").replace(marks[1], ".")) if style.fullmatch(text) else math.nan
        for marks, style in _STYLES.items()
    ]
