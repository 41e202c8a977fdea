"""Read a file's bytes or lines, gzipped or not and of any size, with a message for each way that can fail."""

import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

from onward import OnwardError
from onward.recipes.common.cache import hash_file

MAX_LINE = 10_000_000  # characters
MAX_GROWTH = 200  # of a gzip file as it is unpacked. Real text grows 3 to 30 times.
ALWAYS_UNPACKED = 2**24  # bytes

_GZIP_MAGIC = b"\x1f\x8b"
_FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".txt": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
}

_BLOCK = 2**16  # characters


class QuotingError(OnwardError):
    """Its message may quote the file's cells. `discreet` says the same without them."""

    def __init__(self, message: str, discreet: str = "") -> None:
        super().__init__(message)
        self.discreet = discreet


def format_of(path: Path) -> str | None:
    """The format that the file's name announces, if any."""
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def place(path: Path, number: int, unit: str | None = None) -> str:
    unit = unit or ("row" if format_of(path) in ("parquet", "xlsx") else "line")
    return f"{path.name}, {unit} {number}"


def require_file(path: Path) -> None:
    if path.is_dir():
        raise OnwardError(f"{path} is a folder. Name one file in it.")
    if not path.exists():
        raise OnwardError(f"{path} does not exist. Check the path: a relative one starts from {Path.cwd()}.")


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The file's content, unpacked if it is gzipped."""
    try:
        with path.open("rb") as file:
            # By content, not by name: browsers unpack a download and leave it called .gz.
            packed = file.peek(2).startswith(_GZIP_MAGIC)
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if packed else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise OnwardError(
            f"{path} is a damaged or incomplete gzip file ({error}). Download or compress it again."
        ) from None
    except OSError as error:
        raise OnwardError(
            f"{path} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from None


@contextmanager
def open_bounded(path: Path) -> Iterator[io.BufferedReader]:
    """As `open_bytes`, but a small gzip file cannot fill the memory. What is unpacked cannot seek."""
    with open_bytes(path) as file:
        if isinstance(file, gzip.GzipFile):
            file = io.BufferedReader(_Bounded(path, file))
        yield cast(io.BufferedReader, file)


class _Bounded(io.RawIOBase):
    """Unpack a gzip file, and refuse it once it has grown too much."""

    def __init__(self, path: Path, file: gzip.GzipFile) -> None:
        self._path, self._file, self._unpacked = path, file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(buffer)
        self._unpacked += count
        # Against what has been read and not the file's size, so that the refusal comes early.
        if self._unpacked > ALWAYS_UNPACKED and self._unpacked > MAX_GROWTH * self._packed():
            raise OnwardError(
                f"{self._path} unpacks to over {MAX_GROWTH} times its size, which real data seldom does. "
                "If it is the right file, unpack it with gunzip and give the result."
            )
        return count

    def _packed(self) -> float:
        """A pipe cannot tell how much of it has been read."""
        source = cast(BinaryIO, self._file.fileobj)
        return source.tell() if source.seekable() else math.inf


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """The file's lines, each with its line feed. `encoding` is as in `read_pieces`."""
    for number, line in read_pieces(path, encoding, MAX_LINE + 2):
        if len(line) > MAX_LINE and len(line.removesuffix("\n")) > MAX_LINE:
            raise too_long(path, number, MAX_LINE)
        if number == 1 and "\0" in line:  # later, a zero byte is part of a cell and no sign of UTF-16
            raise not_plain(path, number, encoding)
        yield line


def read_pieces(
    path: Path, encoding: str | None, size: int, keeps_returns: bool = False
) -> Iterator[tuple[int, str]]:
    """Each line with its number, in pieces of at most `size` characters, without a byte-order mark.

    `encoding` is the user's `task.encoding`, or None for UTF-8 where no setting names another. Every kind of
    line end becomes a line feed. With `keeps_returns`, carriage returns stay as they are and end no line,
    unless they are the only line ends that the file begins with.
    """
    with open_bounded(path) as file:
        start = file.peek()[:4096]
        newline = "\n" if keeps_returns and (b"\n" in start or b"\r" not in start) else None
        with _as_text(file, encoding, newline) as text:
            number = 1
            try:
                while piece := text.readline(size):
                    # On any line, since files joined with cat keep each one's mark.
                    yield number, piece.removeprefix("\ufeff")
                    number += piece[-1] == "\n"
            except UnicodeError as error:
                raise OnwardError(
                    f"{place(path, number + _lines_ahead(error))} is not {encoding or 'utf-8'} text. "
                    + _save_again(encoding, "Excel writes cp1252 or utf-16")
                ) from None


def too_long(path: Path, number: int, longest: int) -> OnwardError:
    return OnwardError(
        f"{place(path, number)} is longer than the limit of {longest:,} characters. "
        "Put each row or text on a line of its own."
    )


def not_plain(path: Path, number: int, encoding: str | None) -> OnwardError:
    return OnwardError(
        f"{place(path, number)} holds a zero byte, so it is not plain text. "
        + _save_again(encoding, "such as utf-16-le")
    )


def _save_again(encoding: str | None, hint: str) -> str:
    or_name_it = f", or name its encoding with task.encoding ({hint})" if encoding else ""
    return f"Save the file as UTF-8 text{or_name_it}."


def _as_text(file: BinaryIO, encoding: str | None, newline: str | None) -> io.TextIOWrapper:
    try:
        return io.TextIOWrapper(file, encoding or "utf-8", newline=newline)
    except (LookupError, ValueError):
        raise OnwardError(
            f"task.encoding is {encoding!r}, which is not a text encoding. "
            "Use a name such as utf-8, cp1252 or utf-16."
        ) from None


def _lines_ahead(error: UnicodeError) -> int:
    """Text is decoded a block at a time, so the bad byte may lie some lines past the one being read."""
    if not isinstance(error, UnicodeDecodeError):
        return 0
    return len(re.findall(rb"\r\0*\n|\r|\n", error.object[: error.start]))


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
