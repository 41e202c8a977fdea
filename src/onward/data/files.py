"""Makes a stream of a list of files."""

import glob
import json
import os
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset, get_worker_info

from onward import seeds
from onward.data.order import permutation
from onward.data.own_generators import Spared
from onward.data.plan import at_least
from onward.data.shard_formats import format_of
from onward.data.shards import Chunks, Reader, Seeding, Sharded, Share, Windows, in_lists, joined
from onward.errors import OnwardError

Name = str | os.PathLike[str]
_MIXED_FILES = 8  # over all readers
_MOST_IN_A_CHUNK = 128


def stream(
    files: Name | Iterable[Name],
    *,
    shuffle_buffer: int = 0,
    transform: Callable[[Any], Any] | None = None,
    read: Callable[[str], Iterable[Any]] | None = None,
) -> "Files":
    """Return a stream of the examples in JSON Lines, Parquet or tar files, which the processes share out.

    `files` is a list or a pattern. `transform` changes each example, and `read(path)` yields the examples of
    a file of another kind.
    """
    for name, function in {"transform": transform, "read": read}.items():
        if function is not None and not callable(function):
            raise OnwardError(f"{name} must be a function, not {function!r}.")
    return Files(_paths(files), at_least(0, "shuffle_buffer", shuffle_buffer) or 0, transform, read)


class Files(IterableDataset[Any], Sharded):
    """Is read as one stream where it is not shared out: to validate, in a mixture, or by a plain `for`."""

    def __init__(
        self,
        paths: list[str],
        buffer: int,
        transform: Callable[[Any], Any] | None,
        read: Callable[[str], Iterable[Any]] | None,
    ) -> None:
        self._paths = paths
        self._buffer = buffer
        self._transform = transform
        self._read = read
        names = [(os.path.basename(path), _size(path)) for path in paths]
        for path in () if read else paths:
            format_of(path)
        self.shards = len(paths)
        self.identity = {"shuffle_buffer": buffer}
        self.fingerprint = f"{len(paths)} files, {xxhash.xxh3_64_hexdigest(ascii((names, buffer)).encode())}"
        self._spared: Spared = ()
        self._epoch = 0
        self._mark: Callable[[], str | None] = type(None)
        self._loaded: str | None = None

    def open(self, share: Share, seeding: Seeding, mark: str | None) -> Reader:
        epoch, reader, readers = share
        order = list(range(self.shards))
        order = permutation(self.shards, seeding.seed, "shards", epoch).tolist() if self._buffer else order
        mixed = -(-_MIXED_FILES // readers) if self._buffer else 1
        size = min(-(-self._buffer // mixed) or _MOST_IN_A_CHUNK, _MOST_IN_A_CHUNK)
        # The window's mark, the examples given of that window, and those given in all.
        place = json.loads(mark or "[null, 0, 0]")
        chunks, own = partial(self._chunks, seeding.within(epoch, 0), size), seeding.within(epoch, 1, reader)
        windows = Windows(chunks, order[reader::readers], mixed, self._buffer, own, place[0])
        call = own.calls(self._transform)

        def rows() -> Iterator[Any]:
            for row, *in_windows in windows.rows(joined, place[1]):
                place[:] = *in_windows, place[2] + 1
                yield call(place[2], partial(self._transform, row)) if self._transform else row

        return Reader(rows(), lambda: json.dumps(place))

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        share = Share(self._epoch, worker.id, worker.num_workers) if worker else Share(self._epoch, 0, 1)
        mark, self._loaded = self._loaded, None
        rows, self._mark = self.open(share, Seeding(seeds.current_seed(), self._spared), mark)
        return _sparing_the_globals(rows) if self._transform or self._read else rows

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mark": type(None)}

    def seed_own_generators(self, spared: Spared) -> list[Any]:
        self._spared = spared
        return []

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._mark, self._loaded = epoch, type(None), None

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "mark": self._loaded or self._mark()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._mark, self._loaded = state["epoch"], type(None), state["mark"]

    def _chunks(self, seeding: Seeding, size: int, shard: int, place: Any) -> Chunks:
        path = self._paths[shard]
        if not self._read:
            yield from format_of(path)(path, place, size)
            return
        chunks = in_lists(seeding.within(shard).items(self._read, partial(self._read, path)), size)
        for number, chunk in islice(enumerate(chunks, 1), place, None):
            yield chunk, number


def _sparing_the_globals(rows: Iterator[Any]) -> Iterator[Any]:
    """Put the global generators back after each example, since the code that reads draws from them too."""
    while True:
        states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
        try:
            with seeds.cpu_generators_only():
                row = next(rows)
        except StopIteration:
            return
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])
        yield row


def _paths(files: Any) -> list[str]:
    if isinstance(files, str | os.PathLike):
        if not (paths := sorted(_matching(pattern := os.fspath(files)))):
            raise OnwardError(f"No file matches {pattern}. Check the pattern, and the working directory.")
        return paths
    names = list(files) if isinstance(files, Iterable) else []
    if not names or not all(isinstance(name, str | os.PathLike) for name in names):
        raise OnwardError("stream() takes a list of one or more files, or a pattern such as 'data/*.jsonl'.")
    # A set or `Path.glob` has another order in each process or on each disk.
    paths = list(map(os.fspath, names))
    return paths if isinstance(files, list | tuple) else sorted(paths)


def _matching(pattern: str) -> list[str]:
    if "://" not in pattern:
        return (
            [pattern] if os.path.exists(pattern) else glob.glob(os.path.expanduser(pattern), recursive=True)
        )
    import fsspec

    system, path = fsspec.url_to_fs(pattern)
    return list(map(system.unstrip_protocol, system.glob(path)))


def _size(path: str) -> int | None:
    """None for a remote file, since each process would ask the server about every one."""
    if "://" in path:
        return None
    if not os.path.isfile(path):
        raise OnwardError(f"{path} is not a file. Give stream() files, or a pattern such as 'data/*.jsonl'.")
    return os.path.getsize(path)
