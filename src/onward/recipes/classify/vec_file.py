"""Reads word vectors as fastText, word2vec and GloVe write them in text: a word and its numbers a line."""

import codecs
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.cache import Arrays, cached_arrays, hash_file
from onward.recipes.common.tables.files import MAX_LINE, open_bounded, place, too_long

_FORMAT = "task.vectors should be UTF-8 text with a word and its numbers on each line, separated by spaces."


def read_vectors(path: Path, wanted: Collection[str], first: int) -> tuple[list[str], NDArray[np.float32]]:
    """The file's `first` words and any later ones that are `wanted`. No others are held in memory."""
    try:
        with path.open("rb") as file:  # as it is packed: unpacking would slow every start
            digest = hash_file(file)
    except OSError as error:
        raise OnwardError(f"task.vectors: cannot read {path}: {error.strerror}.") from error
    key = [digest, sorted(wanted), first]
    arrays = cached_arrays("vectors-2", key, lambda: _parse(path, {word.encode() for word in wanted}, first))
    return arrays["words"].tobytes().decode().split("\n"), arrays["vectors"]


def _parse(path: Path, wanted: set[bytes], first: int) -> Arrays:
    lines = _lines(path)
    top_line, top = next(lines, (1, []))
    has_count = len(top) == 2 and all(field.isdigit() and len(field) < 19 for field in top)
    width = int(top[1]) if has_count else len(top) - 1
    if width < 1 or not _is_number(top[-1]):
        raise OnwardError(f"{place(path, top_line)} holds no vector. {_FORMAT}")

    words: dict[bytes, None] = {}
    numbers, found = bytearray(), 0
    for line, fields in lines if has_count else chain([(top_line, top)], lines):
        found += 1
        word, extra = fields[0], len(fields) - 1 - width
        if extra > 0 and not _is_number(fields[extra]):
            continue  # GloVe has a few words with spaces, which no text's words can equal
        if extra:
            raise OnwardError(
                f"{place(path, line)} has {len(fields) - 1} numbers after its word, where line {top_line} "
                f"calls for {width}. Mend or remove the line, or download the file again."
            )
        if (found <= first or word in wanted) and word not in words:
            numbers += _vector(fields, place(path, line)).tobytes()
            words[word] = None
    if has_count and found != int(top[0]):
        raise OnwardError(
            f"{place(path, top_line)} announces {int(top[0]):,} words, but the file has {found:,}. "
            "Download it again, or remove that line if the file was changed on purpose."
        )
    return {
        "words": np.frombuffer(b"\n".join(words), np.uint8),
        "vectors": np.frombuffer(numbers, np.float32).reshape(len(words), width),
    }


def _lines(path: Path) -> Iterator[tuple[int, list[bytes]]]:
    """As bytes, which split at ASCII spaces only: fastText has words with a no-break space in them."""
    with open_bounded(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), b""), start=1):
            if b"\r" in line.strip() or (number <= 2 and b"\0" in line):
                raise OnwardError(
                    f"{place(path, number)} is not a line of text with a line feed at its end. {_FORMAT}"
                )
            if len(line) == MAX_LINE:
                raise too_long(path, number, MAX_LINE)
            if fields := line.removeprefix(codecs.BOM_UTF8).split():
                yield number, fields


def _vector(fields: list[bytes], where: str) -> NDArray[np.float32]:
    try:
        fields[0].decode()
        with np.errstate(over="ignore"):
            vector = np.array([float(field) for field in fields[1:]], np.float32)
    except UnicodeDecodeError:
        raise OnwardError(f"{where} is not UTF-8. {_FORMAT}") from None
    except ValueError:
        odd = next(field for field in fields[1:] if not _is_number(field))[:40].decode(errors="replace")
        raise OnwardError(f"{where}: {odd!r} is not a number such as -0.25. {_FORMAT}") from None
    if not np.isfinite(vector).all():
        raise OnwardError(f"{where} has a number that is not finite. Mend or remove the line.")
    return vector


def _is_number(field: bytes) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True
