"""Finds two files that cannot be translations of each other, line by line."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.checks import ENOUGH_ROWS, structure_fault
from onward.recipes.translate.files import TextFile
from onward.recipes.translate.settings import TranslateSettings

_FEWEST_PAIRS, _STRETCH, _MOST_STRETCHES = 50, 100, 20
_LEAST_VARIANCE = 0.01  # of the logarithm of a length
# The variance of the difference over the sum of the two variances, which is 1 minus their correlation.
_UNRELATED = 0.75
_FIRST_LINES = 1000
_MARKUP = ("<?xml", "<srcset", "<refset", "<tstset", "<tmx", "<doc ")


def file_fault(file: TextFile) -> str | None:
    lines = _first_lines(file)
    cure = "Give each language a file of its own, with one sentence on each line."
    if lines and lines[0].lstrip().lower().startswith(_MARKUP):
        return f"{file.path} looks like XML, and all its markup would be read as text. {cure}"
    return structure_fault(file.path, lines, cure)


def alignment_fault(files: Sequence[TextFile], lines: NDArray[Any], lengths: NDArray[Any]) -> str | None:
    """A long sentence has a long translation. `lengths` has a row of two for each of `lines`."""
    source, target = (file.path for file in files)
    if source == target:
        return f"{source} is given as both the source and the target. Name its translation second."
    logs = np.log(lengths, dtype=np.float32)
    if len(lines) < _FEWEST_PAIRS or (variances := logs.var(0, dtype=np.float64)).min() < _LEAST_VARIANCE:
        return None
    logs /= np.sqrt(variances)
    count = min(max(len(lines) // _STRETCH, 1), _MOST_STRETCHES)
    for numbers, stretch in zip(np.array_split(lines, count), np.array_split(logs, count), strict=True):
        # At least the whole file's variance, since little is left in a stretch of one sorted by length.
        spread = max(2, stretch.var(0, dtype=np.float64).sum())
        if np.diff(stretch).var(dtype=np.float64) > _UNRELATED * spread:
            return (
                f"{source} and {target} seem out of step: in lines {numbers[0] + 1:,} to "
                f"{numbers[-1] + 1:,} the lengths of their sentences are unrelated. Look there and just "
                "before for a line that one of them lacks. Line N of one must translate line N of the other."
            )
    return None


def order_fault(split: str, files: Sequence[TextFile], settings: TranslateSettings) -> str | None:
    """Whether each side has the words of the training data's other side."""
    if split == "train":
        return None
    train = [TextFile(Path(path), settings.encoding) for path in settings.train]
    source, target = map(_first_words, files)
    try:
        known_source, known_target = map(_first_words, train)
    except OnwardError:  # a trained model is scored without its training data
        return None
    if min(source.total(), target.total()) < ENOUGH_ROWS or not (known_source and known_target):
        return None
    if all(
        _overlap(words, other) > max(0.1, 2 * _overlap(words, own))
        for words, own, other in ((source, known_source, known_target), (target, known_target, known_source))
    ):
        return (
            f"task.{split} seems to have its languages the other way round: {files[0].path} has the words "
            f"of {train[1].path}. Give [SOURCE,TARGET], as in task.train."
        )
    return None


def _overlap(one: Counter[str], other: Counter[str]) -> float:
    """The share that two distributions of words have in common."""
    size, other_size = one.total(), other.total()
    return sum(min(count / size, other[word] / other_size) for word, count in one.items())


def _first_words(file: TextFile) -> Counter[str]:
    return Counter(word for line in _first_lines(file) for word in line.split())


def _first_lines(file: TextFile) -> list[str]:
    """None of a file that is gone."""
    return list(islice(file.lines(), _FIRST_LINES)) if file.path.is_file() else []
