"""Finds text data that can be read, but is very likely not what the user meant.

Each finder returns the fault with its cure, or None.
"""

import csv
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward.recipes.common.files import format_of

ENOUGH_ROWS = 10
"""In fewer, a pattern may be chance."""

_ENOUGH_WORDS = 100
_LEAST_KNOWN = 0.05
_IDS_AT_ONCE = 2**22
_LINES_TO_JUDGE = 200
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?\s*")
_JSON = re.compile(r'\s*(\[\s*)*(\{\s*"[^"\n]*"\s*:|\[\s*"[^\n]*?"\s*,\s*")')
_OPENINGS = {
    "%PDF-": "a PDF file",
    "{\\rtf": "an RTF file",
    "version https://git-lfs": "a Git LFS pointer to a file that was not downloaded",
}


def structure_fault(path: Path, lines: Sequence[str], cure: str) -> str | None:
    """For a file that is to be read as plain text. `lines` are its first ones, without their ends."""
    kind = _structure_of(path, [line for line in lines[:_LINES_TO_JUDGE] if line.strip()])
    return kind and f"{path} looks like {kind}, and all its markup would be read as text. {cure}"


def _structure_of(path: Path, lines: list[str]) -> str | None:
    start = "\n".join(lines)[:10_000]
    if opening := next((opening for opening in _OPENINGS if start.startswith(opening)), None):
        return _OPENINGS[opening]
    is_named_json = format_of(path) in ("json", "jsonl")
    if _JSON.match(start) or (is_named_json and start.lstrip().startswith(("{", "[", '"'))):
        return "JSON"
    is_named_table = format_of(path) == "csv" or ".tsv" in map(str.lower, path.suffixes[-2:])
    if format_of(path) == "csv" and any(line.startswith('"') and line.endswith('"') for line in lines):
        return "a table"
    if len(lines) < (2 if is_named_table else ENOUGH_ROWS):
        return None
    for separator in "\t,;|":
        # In prose a space follows a comma, and a tab only indents.
        if is_named_table or separator == "\t" or separator + " " not in lines[0]:
            quote = None if separator == "\t" else '"'
            cells = (line.strip(" \t")[:10_000] + "\n" for line in lines)
            try:
                widths = [len(row) for row in csv.reader(cells, delimiter=separator, quotechar=quote)]
            except csv.Error:
                continue
            usual = max(set(widths), key=widths.count)
            if usual > 1 and widths.count(usual) >= max(2, 0.9 * len(widths)):
                return f"a table of {usual} columns"
    return None


def column_fault(
    path: Path, texts: Mapping[str, Sequence[str]], others: Mapping[str, Sequence[Any]]
) -> str | None:
    """For the columns of texts, and any of choices or labels, each by its setting."""
    columns, cure = {**texts, **others}, "Choose columns by name, or by number counted from 0."
    if len(next(iter(texts.values()))) < ENOUGH_ROWS:
        return None
    for setting, cells in texts.items():
        if all(map(_NUMBER.fullmatch, cells)):
            return f"{setting} is a column of {path} that holds only numbers, such as {cells[0]}. {cure}"
    for one, other in combinations(columns, 2):
        if columns[one] == columns[other] and any(columns[one]):
            return f"{one} and {other} are the same in every row of {path}. {cure}"
    inputs = [cells for setting, cells in columns.items() if setting != "task.label"]
    if all(cell == cells[0] for cells in inputs for cell in cells):
        return f"Every row of {path} has the same text, {inputs[0][0][:40]!r}. {cure}"
    return None


class TokenCounts:
    """Count a split's tokens, and tell whether too many of them are unknown to the model."""

    def __init__(
        self, ids: NDArray[Any], unknown_id: int | None, spell: Callable[[int], str], fillers: int = 0
    ) -> None:
        """`spell` gives a token's text. `fillers` of the unknown ids stand for no text."""
        self._spell, self._unknown_id = spell, unknown_id
        self.total, self.unknown = len(ids) - fillers, 0
        if unknown_id is not None and len(ids):
            size = max(int(ids.max()), unknown_id) + 1
            starts = range(0, len(ids), _IDS_AT_ONCE)
            self._counts = np.sum([np.bincount(ids[i : i + _IDS_AT_ONCE], minlength=size) for i in starts], 0)
            self.unknown = max(0, int(self._counts[unknown_id]) - fillers)

    def __str__(self) -> str:
        return f"{self.total:,}" + (f" ({self.unknown:,} unknown)" if self.unknown else "")

    def fault(self, path: Path, is_scored: bool) -> str | None:
        """Punctuation does not count as known, since languages share it.

        A few texts to predict for may well be all unknown words, but a score on them means nothing.
        """
        if not self.unknown:
            return None
        known = 0
        for number in np.argsort(-self._counts)[: np.count_nonzero(self._counts)].tolist():
            if number != self._unknown_id and any(map(str.isalnum, self._spell(number))):
                known += int(self._counts[number])
            if known >= _LEAST_KNOWN * (known + self.unknown):
                return None
        if known + self.unknown < _ENOUGH_WORDS and (known or not is_scored):
            return None
        return (
            f"The model's vocabulary lacks {self.unknown:,} of the {known + self.unknown:,} words in {path}. "
            "Check that it is the right file, in the model's language, and read in the right encoding."
        )
