"""Reads JSON Lines, Parquet and tar files in chunks, from a place that it can seek."""

import gzip
import json
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from onward.data.shards import Chunks, in_lists
from onward.errors import OnwardError

Format = Callable[[str, Any, int], Chunks]
"""Takes a file's path, the place to start from or None, and the most examples of a chunk."""
_Placed = Iterator[tuple[Any, Any]]


def format_of(path: str) -> Format:
    for ending, read in _FORMATS.items():
        if path.lower().endswith(ending):
            return read
    raise OnwardError(
        f"stream() cannot tell how to read {path}. It knows {', '.join(_FORMATS)}. For other files, give "
        "read=, a function that takes a path and yields its examples."
    )


@contextmanager
def _opened(path: str, *faults: type[Exception]) -> Iterator[Any]:
    """Open a file, and name it in the errors of reading it."""
    faults += (OSError, EOFError, zlib.error)
    try:
        with _open(path) as file:
            yield gzip.GzipFile(fileobj=file) if path.lower().endswith("gz") else file
    except faults as error:
        raise OnwardError(f"{path} cannot be read: {error}. Mend or replace the file.") from error


def _open(path: str) -> Any:
    if "://" not in path:
        return open(path, "rb")
    import fsspec

    return fsspec.open(path, "rb")


def _in_chunks(rows: _Placed, size: int) -> Chunks:
    return (([row for row, _ in chunk], chunk[-1][1]) for chunk in in_lists(rows, size))


def _json_lines(path: str, place: Any, size: int) -> Chunks:
    return _in_chunks(_lines(path, *(place or (0, 0))), size)


def _lines(path: str, offset: int, number: int) -> _Placed:
    with _opened(path) as file:
        file.seek(offset)
        for line in file:
            offset, number = offset + len(line), number + 1
            try:
                if not (text := line.decode("utf-8-sig")).strip():
                    continue
                if type(row := json.loads(text)) is list and path.lower().endswith((".json", ".json.gz")):
                    raise ValueError("it is a list")
            except ValueError as error:
                raise OnwardError(
                    f"Line {number} of {path} is not JSON Lines ({getattr(error, 'msg', error)}). Each line "
                    "must hold one whole example, in UTF-8."
                ) from None
            yield row, (offset, number)


def _parquet(path: str, place: Any, size: int) -> Chunks:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise OnwardError(f"Reading {path} needs pyarrow. Run `pip install pyarrow`.") from None
    first, done = place or (0, 0)
    with _opened(path, ArrowException) as file:
        table = parquet.ParquetFile(file, pre_buffer=False)
        for group in range(first, table.num_row_groups):
            for number, batch in enumerate(table.iter_batches(size, [group], use_threads=False), 1):
                if group > first or number > done:
                    yield batch.to_pylist(), (group, number)


def _tar(path: str, place: Any, size: int) -> Chunks:
    return _in_chunks(_samples(path, place or 0), size)


def _samples(path: str, offset: int) -> _Placed:
    """Join the members that follow each other with one name up to its first dot, as WebDataset does."""
    with _opened(path, tarfile.TarError) as file:
        file.seek(offset)
        sample: dict[str, Any] = {}
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in iter(archive.next, None):
                folder, slash, name = member.name.rpartition("/")
                stem, _, ending = name.partition(".")
                if not (stem and member.isfile() and (contents := archive.extractfile(member))):
                    continue
                if sample and sample["__key__"] != folder + slash + stem:
                    yield sample, member.offset
                    sample = {}
                sample |= {"__key__": folder + slash + stem, ending: contents.read()}
            # tarfile takes a missing or a damaged header for the end, which is a block of zeros.
            file.seek(archive.offset)
            if (last := file.read(tarfile.BLOCKSIZE)) != bytes(tarfile.BLOCKSIZE):
                is_cut = len(last) < tarfile.BLOCKSIZE
                raise tarfile.ReadError("it is cut short" if is_cut else f"no header at {archive.offset}")
            if sample:
                yield sample, archive.offset


_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".jsonl.gz", ".ndjson", ".json", ".json.gz"), _json_lines),
    ".parquet": _parquet,
    **dict.fromkeys((".tar", ".tar.gz", ".tgz"), _tar),
}
