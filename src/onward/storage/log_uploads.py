"""Keeps the logs of a scratch directory in an object store, as the pieces that `log_pieces` describes.

What was appended goes up as a new piece. Sixteen pieces that have been merged equally often become one,
three times over at most: no byte goes up more than four times, and few pieces stand at any time.
"""

import threading
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

import xxhash

from onward.storage.interface import Storage
from onward.storage.log_pieces import (
    BOARD,
    EVENTS,
    INDEX,
    METRICS,
    PIECES,
    Index,
    LogPiece,
    checksum_of,
    encode_index,
    is_log,
    join,
    read_index,
)

_MERGED_AT_ONCE = 16
_MAX_MERGES = 3


class LogUploader:
    """Fetches a folder's logs to the directory `local`, and sends what is appended there while `holds()`."""

    def __init__(self, storage: Storage, local: Path, holds: Callable[[], bool]) -> None:
        self._storage = storage
        self._local = local
        self._holds = holds
        self._turn = threading.Lock()
        self._index: Index = {}
        self._synced: set[str] = set()
        self._is_half_fetched = False

    def fetch(self, to_append: bool) -> None:
        """Download the logs. For a writer, also join the TensorBoard files of earlier starts."""
        with self._turn:
            self._synced.clear()
            self._is_half_fetched = True
            index = read_index(self._storage.open)
            # A live run may merge pieces away while they are being fetched.
            while (
                not self._download(index, to_append) and (latest := read_index(self._storage.open)) != index
            ):
                index = latest
            self._is_half_fetched = False
            if to_append:
                self._make_whole([log for log in self._index if log not in (METRICS, EVENTS)])
                # A new TensorBoard file is numbered by those before it, whose contents are not needed.
                (self._local / BOARD).mkdir(exist_ok=True)
                for log in filter(is_log, (f"{BOARD}/{file}" for file in self._storage.list(BOARD))):
                    (self._local / log).touch()

    def sync(self, logs: Iterable[str]) -> None:
        """Send what is new in these logs, and list it in the index."""
        with self._turn:
            self._sync(list(logs))

    def share_events(self) -> None:
        """Send the new events, unless another upload is under way."""
        if self._turn.acquire(blocking=False):  # a long upload must not hold up the lease's renewals
            try:
                if self._size(EVENTS) > _length(self._index.get(EVENTS, [])):
                    self._sync([EVENTS])
            finally:
                self._turn.release()

    def close(self) -> None:
        """Join each log into one file, if all is synced: a run that leaves in haste must not wait."""
        if METRICS in self._synced and self._is_current():
            with self._turn:
                self._make_whole(list(self._index))

    def _download(self, index: Index, with_board: bool) -> bool:
        """Download the logs, and return whether every piece was there."""
        self._index = {}
        is_complete = True
        for log in {METRICS, EVENTS, *(index if with_board else ())}:
            pieces = index.get(log)
            if pieces is None:
                if (size := self._storage.size(log)) is None:
                    continue
                pieces = [LogPiece(log, size, _MAX_MERGES, "")]
            (self._local / log).parent.mkdir(exist_ok=True)
            with open(self._local / log, "w+b") as file:
                file.writelines(join(self._storage.open, pieces))
                if file.tell() != _length(pieces):
                    is_complete = False
                elif log not in index:
                    file.seek(0)
                    pieces = [pieces[0]._replace(checksum=checksum_of(file, pieces[0].length))]
            self._index[log] = pieces
        return is_complete

    def _sync(self, logs: list[str]) -> None:
        if not self._is_half_fetched and self._holds():
            index = self._index | {log: self._upload(log) for log in logs}
            if self._commit(index):
                self._synced.update(logs)

    def _upload(self, log: str) -> list[LogPiece]:
        """Send what the store lacks, and return all of the log's pieces."""
        pieces, merges = list(self._index.get(log, ())), 0
        with open(self._local / log, "rb") as file:
            if log not in self._synced:  # a resume cuts the log back, and may have gone on differently
                for number, piece in enumerate(pieces):
                    if checksum_of(file, piece.length) != piece.checksum:
                        pieces, merges = pieces[:number], piece.merges
                        break
            if self._size(log) == _length(pieces):
                return pieces
            peers = _MERGED_AT_ONCE - 1
            while merges < _MAX_MERGES and [piece.merges for piece in pieces[-peers:]] == [merges] * peers:
                pieces, merges = pieces[:-peers], merges + 1
            file.seek(_length(pieces))
            data = file.read()
        piece = LogPiece(f"{PIECES}/{uuid.uuid4().hex}", len(data), merges, xxhash.xxh3_128_hexdigest(data))
        self._storage.put(piece.file, [data])
        return [*pieces, piece]

    def _make_whole(self, logs: list[str]) -> None:
        """Upload whole logs. A kill is safe: a new file starts with what the index uses of the old one."""
        for log in logs:
            if not self._replace(log, (self._local / log).read_bytes()):
                return
        self._commit({log: pieces for log, pieces in self._index.items() if log not in logs})

    def _commit(self, index: Index) -> bool:
        if index == self._index:
            return True
        is_tidy = self._synced and _files(self._index) <= _files(index)
        if not self._replace(INDEX, encode_index(index)):
            return False
        self._index = index
        if not is_tidy:
            # Listed before the lease is checked, so that no successor's piece can be among them.
            unused = {f"{PIECES}/{name}" for name in self._storage.list(PIECES)} - _files(index) - {INDEX}
            if unused and self._holds():
                for name in unused:
                    self._storage.delete(name)
        return True

    def _replace(self, name: str, data: bytes) -> bool:
        """Replace a file under the lease, so that no pause can make this overwrite a successor's."""
        for _ in range(3):  # a try can fail because an earlier one arrived and its answer was lost
            if self._storage.put_if(name, data, self._holds):
                return True
            if not self._holds():
                return False
        raise OSError(f"Something else keeps rewriting {name}.")

    def _is_current(self) -> bool:
        return all(self._size(log) == _length(pieces) for log, pieces in self._index.items())

    def _size(self, log: str) -> int:
        path = self._local / log
        return path.stat().st_size if path.exists() else 0


def _length(pieces: list[LogPiece]) -> int:
    return sum(piece.length for piece in pieces)


def _files(index: Index) -> set[str]:
    return {piece.file for pieces in index.values() for piece in pieces}
