"""Plain text of any size, gzipped or not, read a little at a time."""

from collections.abc import Iterator
from pathlib import Path

from onward import OnwardError
from onward.recipes.common.cache import hash_file
from onward.recipes.common.tables.files import not_plain, open_bounded, read_pieces, too_long

_BLOCK = 2**16  # characters


def read_blocks(path: Path, encoding: str) -> Iterator[str]:
    """The text, however long its lines, with a line feed for every kind of line end."""
    for number, piece in read_pieces(path, encoding, _BLOCK):
        if "\0" in piece:
            raise not_plain(path, number, encoding)
        yield piece


def read_text_lines(path: Path, encoding: str | None, longest: int) -> Iterator[str]:
    """Without their ends. `longest` is in characters.

    In a file with line feeds only those end a line: crawled corpora have stray carriage returns, which
    would put two aligned files out of step.
    """
    for number, piece in read_pieces(path, encoding, longest + len("\ufeff\r\n"), keeps_returns=True):
        line = piece.removesuffix("\r\n").removesuffix("\n")
        if len(line) > longest:
            raise too_long(path, number, longest)
        if "\0" in line:
            raise not_plain(path, number, encoding)
        if piece:  # not a byte-order mark alone
            yield line


def digest_of(path: Path) -> str:
    """A hash of the file's unpacked bytes."""
    if path.exists() and not (path.is_file() or path.is_dir()):  # this would drain it
        raise OnwardError(
            f"{path} is a pipe or a device, and must be read more than once. Save it to a file."
        )
    with open_bounded(path) as file:
        return hash_file(file)
