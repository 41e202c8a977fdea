"""Numbers and labels that stand one on each line, as people type them and spreadsheets save them."""

import math
import re

_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
# A missing value or a bad number. Passed over as a heading, it would shift all later values.
_VALUE_LIKE = re.compile(r"|n/?a|nan|null|none|\?|#\S*[!?a]|[-+.(<>~$\u2212]*(\d.*|inf|infinity)|-+", re.I)
_THOUSANDS = re.compile(r"\s*[-+\u2212]?[1-9]\d{0,2},\d{3}\s*")


def trimmed(line: str) -> str:
    """Without padding, and the empty cells that a spreadsheet leaves at the end of a row."""
    return line.strip().rstrip(",;\t ").lstrip("\ufeff")


def cell_in(line: str) -> str | None:
    """The line's one cell, out of its quotes. None if it has several."""
    if quoted := _QUOTED.fullmatch(text := trimmed(line)):
        return quoted[1].replace('""', '"').strip()
    return None if re.search("[,;\t]", text) else text


def is_heading(line: str) -> bool:
    """Whether a line above the first number may be a title or a column's name."""
    return not _VALUE_LIKE.fullmatch(trimmed(line).strip('"'))


def number_in(cell: str, has_decimal_commas: bool = False) -> float:
    """NaN unless it is a finite number that can be read in only one way, which 1,500 alone cannot."""
    if "." in cell if has_decimal_commas else may_be_thousands(cell):
        return math.nan
    try:
        value = float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return math.nan
    return value if math.isfinite(value) else math.nan


def may_be_thousands(cell: str) -> bool:
    return "," in cell and bool(_THOUSANDS.fullmatch(cell))
