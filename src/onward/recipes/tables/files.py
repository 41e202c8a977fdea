"""From a path to bytes or lines of text, with a message for each way that can fail."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from onward.errors import OnwardError

MAX_LINE = 10_000_000  # characters

_GZIP_MAGIC = b"\x1f\x8b"
_FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".txt": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
}


class QuotingError(OnwardError):
    """Its message may quote the file's cells. `discreet` says the same without them."""

    def __init__(self, message: str, discreet: str = "") -> None:
        super().__init__(message)
        self.discreet = discreet


def format_of(path: Path) -> str | None:
    """The format that the file's name announces, if any."""
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def place(path: Path, number: int, unit: str = "line") -> str:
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


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """The file's lines, with every kind of line end turned into \\n and no byte-order mark."""
    with open_bytes(path) as file, _as_text(file, encoding) as text:
        number = 1
        try:
            while line := text.readline(MAX_LINE + 1):
                _check_line(path, number, line)
                # On any line, since files joined with cat keep each one's mark.
                yield line.removeprefix("\ufeff")
                number += 1
        except UnicodeError as error:
            raise OnwardError(
                f"{place(path, number + _lines_ahead(error))} is not {encoding} text. Save the file as "
                "UTF-8, or name its encoding with task.encoding (Excel writes cp1252 or utf-16)."
            ) from None


def _as_text(file: BinaryIO, encoding: str) -> io.TextIOWrapper:
    try:
        return io.TextIOWrapper(file, encoding)
    except LookupError:
        raise OnwardError(
            f"task.encoding is {encoding!r}, which is not a text encoding. "
            "Use a name such as utf-8, cp1252 or utf-16."
        ) from None


def _check_line(path: Path, number: int, line: str) -> None:
    if len(line) > MAX_LINE and not line.endswith("\n"):
        raise OnwardError(
            f"{place(path, number)} is longer than the limit of {MAX_LINE:,} characters. "
            "Put each row on a line of its own, or save the table as Parquet."
        )
    if number == 1 and "\0" in line:
        raise OnwardError(
            f"{place(path, number)} holds zero bytes, so it is not plain text. Save the file as UTF-8, "
            "or name its encoding with task.encoding (such as utf-16-le)."
        )


def _lines_ahead(error: UnicodeError) -> int:
    """Text is decoded a block at a time, so the bad byte may lie some lines past the one being read."""
    if not isinstance(error, UnicodeDecodeError):
        return 0
    return len(re.findall(rb"\r\0*\n|\r|\n", error.object[: error.start]))
