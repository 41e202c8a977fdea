"""A recording as text: one number on each line, below any title or header."""

import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.folders import Entry
from onward.recipes.common.one_column import cell_in, is_heading, number_in

_LONGEST_LINE = 1000  # characters
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def read_samples(entry: Entry, encoding: str, passed_over: Counter[str]) -> NDArray[np.float64]:
    with entry.open() as file:
        try:
            # Bytes that do not decode are kept, so that the refusal can name their line.
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        except LookupError:
            raise OnwardError(
                f"task.encoding is {encoding!r}, which is not a text encoding. Use a name such as utf-8."
            ) from None
        samples = np.fromiter(_numbers(entry, _lines(entry, text), passed_over), np.float64)
    if not len(samples):
        raise OnwardError(f"{entry} holds no numbers. If it is not a recording, move it out of the folder.")
    return samples


def _lines(entry: Entry, text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    number = 1
    try:
        for line in iter(partial(text.readline, _LONGEST_LINE + 1), ""):
            if len(line) > _LONGEST_LINE and not line.endswith("\n"):
                raise OnwardError(
                    f"{entry}, line {number} is longer than the limit of {_LONGEST_LINE:,} characters. "
                    "Put each sample on a line of its own."
                )
            if _NOT_TEXT.search(line):
                raise UnicodeError
            yield number, line.strip("\ufeff \t\n")
            number += 1
    except UnicodeError:
        raise OnwardError(
            f"{entry}, line {number} is not {text.encoding} text. Save the file as UTF-8, or name its "
            "encoding with task.encoding (such as cp1252 or utf-16)."
        ) from None


def _numbers(entry: Entry, lines: Iterable[tuple[int, str]], passed_over: Counter[str]) -> Iterator[float]:
    """An empty cell above a sample is a missing one. Above a header, or at the end, it is only a gap."""
    has_begun, gap = False, 0
    for number, line in lines:
        try:
            value = float(line)  # far quicker, and nearly always enough
        except ValueError:
            if (cell := cell_in(line)) == "":
                gap = gap or (number if line else 0)
                continue
            if not has_begun and is_heading(line):
                gap = 0
                passed_over["line of title or header"] += 1
                continue
            value = number_in(cell or "")
        if gap or not math.isfinite(value):
            raise OnwardError(
                f"{entry}, line {gap or number} is {'' if gap else line[:40]!r}. Give one finite number on "
                "each line, with a point for decimals. Save several channels as .npy or EDF."
            )
        has_begun = True
        yield value
