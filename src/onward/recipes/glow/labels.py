"""The images' labels, from an array file or from text."""

import math
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.arrays import of_split, read_arrays
from onward.recipes.common.files import place, read_text_lines
from onward.recipes.common.one_column import cell_in, is_heading, number_in
from onward.recipes.glow.settings import GlowSettings
from onward.toolkit import say

LONGEST_LINE = 1000  # characters
_MOST_HEADINGS = 20


def read_labels(path: Path, split: str, images: int, settings: GlowSettings) -> list[str]:
    """Of a text file, the number of `images` tells whether it has a header."""
    if path.name.lower().removesuffix(".gz").endswith((".txt", ".csv", ".tsv")):
        lines = _labelled_lines(path, images, settings.encoding)
        return [_label(path, number, line, settings.condition == "number") for number, line in lines]
    if (labels := labels_among(of_split(read_arrays(path), split))) is None:
        raise OnwardError(f"{path} does not hold one list of labels. Give an array with one for each image.")
    return labels


def labels_among(arrays: Mapping[str, NDArray[Any]]) -> list[str] | None:
    lists = [array.ravel() for array in arrays.values() if is_list(array)]
    if len(lists) != 1:
        return None
    values = lists[0].tolist()
    return [str(v.decode(errors="replace") if isinstance(v, bytes) else v).removesuffix(".0") for v in values]


def is_list(array: NDArray[Any]) -> bool:
    return array.ndim > 0 and array.shape[1:] in ((), (1,))


def as_class(cell: str) -> str:
    """One spelling for each accent and each whole number."""
    return re.sub(r"^([0-9]+)\.0*$", r"\1", unicodedata.normalize("NFC", cell))


def _labelled_lines(path: Path, images: int, encoding: str) -> list[tuple[int, str]]:
    """Without empty lines and headings. A heading is a line too many that is no number and has no equal."""
    lines: list[tuple[int, str]] = []
    for number, line in enumerate(read_text_lines(path, encoding, LONGEST_LINE), start=1):
        if cell_in(line) != "":
            lines.append((number, line))
        if len(lines) > images + _MOST_HEADINGS:
            raise OnwardError(f"{path} has more labels than the {images:,} images. Give one for each.")
    cells = [cell_in(line) for _, line in lines]

    def is_odd(row: int) -> bool:
        return is_heading(lines[row][1]) and (cells[row] is None or cells.count(cells[row]) == 1)

    extra = len(lines) - images
    if extra < 0 or not all(map(is_odd, range(extra))):
        return lines
    (first, text), (last, _) = lines[extra], lines[-1]
    if is_odd(extra) and last - first >= images:
        raise OnwardError(
            f"{place(path, first)} is {text[:40]!r}, which may be a header, and an empty line below it a "
            "missing label. Fill in the empty lines, or remove them."
        )
    if extra:
        say(f"{place(path, lines[extra - 1][0])} is taken as the header: {lines[extra - 1][1][:40]!r}.")
    return lines[extra:]


def _label(path: Path, number: int, line: str, is_number: bool) -> str:
    cell = cell_in(line)
    if cell is not None and not is_number:
        return as_class(cell)
    if cell is not None and not math.isnan(value := number_in(cell)):
        return repr(value)
    wanted = "number, with a point for decimals" if is_number else "label, in quotes if it holds a comma"
    raise OnwardError(
        f"{place(path, number)} is {line.strip()[:40]!r}. Each line holds one {wanted}, and no more."
    )
