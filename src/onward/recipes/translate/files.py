"""The user's line-aligned files: sentences, and the weights of their pairs."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.files import digest_of, place, read_text_lines
from onward.recipes.common.one_column import cell_in, is_heading, may_be_thousands, number_in, trimmed

LONGEST_LINE = 100_000  # characters
_FIRST_LINES = 1000


@dataclass
class TextFile:
    """A file of lines, which is hashed at most once."""

    path: Path
    encoding: str | None

    def lines(self) -> Iterator[str]:
        return read_text_lines(self.path, self.encoding, LONGEST_LINE)

    @cached_property
    def digest(self) -> str:
        if self.path.is_file():  # one of the wrong kind is refused before gigabytes of it are hashed
            deque(islice(self.lines(), _FIRST_LINES), maxlen=0)
        return digest_of(self.path)


def read_weights(file: TextFile, count: int) -> NDArray[np.float64]:
    """A title, a header and empty lines are passed over: the count shows if a weight went with them."""
    weights = np.fromiter(islice(_weights(file), count + 1), np.float64)
    if len(weights) != count:
        found = f"only {len(weights):,} weights" if len(weights) < count else "too many weights"
        raise OnwardError(f"{file.path} has {found} for {count:,} pairs. Give one line to each.")
    return weights


def _weights(file: TextFile) -> Iterator[float]:
    has_begun = False
    for number, line in enumerate(file.lines(), start=1):
        if (cell := cell_in(line)) == "" or (not has_begun and is_heading(line)):
            continue
        if may_be_thousands(cell := cell or trimmed(line)):
            raise OnwardError(
                f"{place(file.path, number)}: the comma may mark decimals or thousands. Use a point."
            )
        if not (weight := number_in(cell)) >= 0:
            raise OnwardError(
                f"{place(file.path, number)} is {line[:40]!r}. Give each pair a number, 0 or more."
            )
        has_begun = True
        yield weight
