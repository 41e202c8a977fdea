"""Data that can only be read in order. Its place is its own `state_dict`, or else a count to read past."""

import copy
import warnings
from itertools import islice, pairwise
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from onward import seeds
from onward.errors import OnwardError, OnwardWarning

_PROTOCOL = ("state_dict", "load_state_dict")


def is_stream(dataset: Any) -> bool:
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    can_be_one = hasattr(dataset, "__iter__") and not isinstance(dataset, DataLoader | set | frozenset)
    # A stream of torch's may have a length, and inherits a __getitem__ that only raises.
    return isinstance(dataset, IterableDataset) or (can_be_one and not is_indexed)


class Cursor:
    """Reads a stream, one pass after another. The global generators are seeded by the place in it."""

    def __init__(self, stream: Any, key: tuple[int, ...] = ()) -> None:
        self._stream = stream
        self._key = key
        self._rows: Any = None
        self._pass = -1
        self._saved: dict[str, Any] | None = None
        self._has_state = _is_stateful(stream) and not _forgets_its_buffer(stream)

    def resume(self, state: dict[str, Any] | None) -> None:
        self._rows, self._saved = None, state

    def state(self) -> dict[str, Any] | None:
        if self._saved is not None:  # some streams report a loaded state only once they have been read
            return self._saved
        holders = {"stream": self._stream} if self._has_state else {}
        if self._rows is not self._stream and _is_stateful(self._rows):
            holders["iterator"] = self._rows
        return {name: holder.state_dict() for name, holder in holders.items()} or None

    def read(self, number: int, offset: int, count: int) -> list[Any]:
        """Rows from `offset` on in pass `number`. Fewer than `count` end the pass."""
        is_resumed = self._saved is not None
        if self._rows is None or number != self._pass:
            self._open(number, offset, count)
        rows = self._next(offset, count)
        if not rows and not offset and is_resumed:  # what was loaded was the end of the pass before
            self._open(number, offset, count)
            rows = self._next(offset, count)
        if not rows and not offset:
            cure = (
                "Check its source." if not number else "Give one that can be iterated again, not a generator."
            )
            raise OnwardError(
                f"The stream {type(self._stream).__name__} is empty in pass {number + 1}. {cure}"
            )
        return rows

    def _open(self, number: int, offset: int, count: int) -> None:
        saved, self._saved, self._pass = copy.deepcopy(self._saved) or {}, None, number
        seeds.seed_globals(seeds.current_seed(), "open stream", *self._key, number)
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(number)
        if "stream" in saved:
            self._stream.load_state_dict(saved["stream"])
        self._rows = iter(self._stream)
        if offset and "iterator" in saved:
            self._rows.load_state_dict(saved["iterator"])
        elif offset and not saved:
            self._read_past(offset, count)

    def _read_past(self, offset: int, count: int) -> None:
        lack = "does not save its shuffle buffer" if _is_stateful(self._stream) else "has no state_dict()"
        warnings.warn(
            f"The stream {type(self._stream).__name__} {lack}, so {offset:,} examples are read again "
            "to find its place. That takes as long as it did the first time.",
            OnwardWarning,
            stacklevel=1,
        )
        for start, stop in pairwise([0, *range(offset % count or count, offset + 1, count)]):
            if len(self._next(start, stop - start)) < stop - start:
                raise OnwardError(
                    f"The stream {type(self._stream).__name__} ends before example {offset:,}, where the run "
                    "stands. Give the same data as before."
                )

    def _next(self, offset: int, count: int) -> list[Any]:
        seeds.seed_globals(seeds.current_seed(), "read stream", *self._key, self._pass, offset)
        return list(islice(self._rows, count))


def _is_stateful(holder: Any) -> bool:
    return all(hasattr(holder, method) for method in _PROTOCOL)


def _forgets_its_buffer(stream: Any) -> bool:
    """The state of a shuffled Hugging Face stream leaves out the examples that wait in its buffer."""
    stages = [getattr(stream, "_ex_iterable", None)]
    while stages:
        if (stage := stages.pop()) is not None:
            if type(stage).__name__ == "BufferShuffledExamplesIterable":
                return True
            stages += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return False
