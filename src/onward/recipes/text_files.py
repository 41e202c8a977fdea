"""Plain text of any size, gzipped or not, read a block at a time."""

import codecs
from collections.abc import Iterator
from pathlib import Path

import xxhash

from onward.errors import OnwardError
from onward.recipes.tables.files import open_bytes, place

_BLOCK = 2**16


def read_blocks(path: Path, encoding: str) -> Iterator[str]:
    """The text, with line feeds in the place of CR LF and with no byte-order mark."""
    try:
        "".encode(encoding)
        decoder = codecs.getincrementaldecoder(encoding)()
    except LookupError:
        raise OnwardError(
            f"task.encoding is {encoding!r}, which is not a text encoding. "
            "Use a name such as utf-8, cp1252 or utf-16."
        ) from None
    line, held, is_first = 1, "", True
    with open_bytes(path) as file:
        while True:
            raw = file.read(_BLOCK)
            try:
                text = held + decoder.decode(raw, final=not raw)
            except UnicodeError as error:
                ahead = (
                    error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
                )
                raise _not_text(path, line + ahead, encoding) from None
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise OnwardError(
                    f"{place(path, line)} holds a zero byte, so it is not plain text. Remove it, or if the "
                    "file is UTF-16, set task.encoding=utf-16-le."
                )
            held = "\r" if raw and text.endswith("\r") else ""  # its line feed may open the next block
            text = text.removesuffix(held).replace("\r\n", "\n")
            yield text.removeprefix("\ufeff") if is_first else text
            line, is_first = line + text.count("\n"), False
            if not raw:
                return


def read_text_lines(path: Path, encoding: str, longest: int) -> Iterator[str]:
    """Only a line feed ends a line. `longest` is in characters."""
    number, rest = 0, ""
    for block in read_blocks(path, encoding):
        *lines, rest = (rest + block).split("\n")
        for ahead, line in enumerate([*lines, rest], start=1):
            if len(line) > longest:
                raise OnwardError(
                    f"{place(path, number + ahead)} is longer than the limit of {longest:,} characters. "
                    "Put each text on a line of its own: only a line feed ends one."
                )
        yield from lines
        number += len(lines)
    if rest:
        yield rest


def digest_of(path: Path) -> str:
    """A hash of the file's unpacked bytes."""
    if path.exists() and not (path.is_file() or path.is_dir()):  # this would drain it
        raise OnwardError(
            f"{path} is a pipe or a device, and must be read more than once. Save it to a file."
        )
    digest = xxhash.xxh3_128()
    with open_bytes(path) as file:
        while block := file.read(16 * _BLOCK):
            digest.update(block)
    return digest.hexdigest()


def _not_text(path: Path, line: int, encoding: str) -> OnwardError:
    return OnwardError(
        f"{place(path, line)} is not {encoding} text. Save the file as UTF-8, or name its encoding with "
        "task.encoding (such as cp1252 or utf-16)."
    )
