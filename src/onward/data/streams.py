"""Reads data that has no index, and resumes it by its `state_dict` or else by reading up to the position."""

import copy
import inspect
import warnings
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from onward import seeds
from onward.data.own_generators import OwnGenerators, Spared
from onward.errors import OnwardError, OnwardWarning

_PROTOCOL = ("state_dict", "load_state_dict")


def is_stream(dataset: Any) -> bool:
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    can_be_one = hasattr(dataset, "__iter__") and not isinstance(dataset, DataLoader | set | frozenset | type)
    # A stream of torch's may have a length, and inherits a __getitem__ that only raises.
    return isinstance(dataset, IterableDataset) or (can_be_one and not is_indexed)


def is_hugging_face(stream: Any) -> bool:
    return type(stream).__module__ == "datasets.iterable_dataset"


class Cursor:
    """Reads a stream, one pass after another, with the global generators seeded by the position in it.

    `key` sets a stream apart from the run's training data, which has no key and is read once a step.
    """

    def __init__(
        self, stream: Any, key: tuple[int, ...] = (), seed: int | None = None, is_shared: bool = True
    ) -> None:
        """`is_shared` says that every process reads the same rows."""
        self._generators = OwnGenerators()
        self._stream = stream
        self._name = f"The stream {type(stream).__name__}"
        self._key = key
        self._seed = seed
        self._has_state = _is_stateful(stream) and not _forgets_its_buffer(stream)
        self._saved: dict[str, Any] | None = None
        self._pass: int | None = None
        self._rows: Any = None  # None too once the pass has ended: some iterators would start over
        self._sizes: list[tuple[int, int]] = []  # from which offset on this pass was read how many at a time
        if is_shared and getattr(getattr(stream, "_distributed", None), "world_size", 1) > 1:
            raise OnwardError(
                f"{self._name} is split by node. Give every process the whole stream: Onward shares out "
                "each batch."
            )

    def seed_own_generators(self, spared: Spared) -> None:
        """From now on, seed the stream's own generators too, unless its state is to hold them."""
        of_a_mixture = getattr(self._stream, "seed_own_generators", None)
        self._generators = OwnGenerators(of_a_mixture(spared) if of_a_mixture else [self._stream], spared)

    @property
    def has_state(self) -> bool:
        """Whether its place is in the stream's own state, which a failed read leaves half moved."""
        return self._has_state or _is_stateful(self._rows)

    def resume(self, state: dict[str, Any] | None) -> None:
        self._pass, self._rows, self._sizes, self._saved = None, None, [], state

    def state(self) -> dict[str, Any]:
        if self._saved is not None:  # some streams report a loaded state only once they have been read
            return self._saved
        state: dict[str, Any] = {"sizes": list(self._sizes)}
        if self._has_state:
            state["stream"] = without_leftovers(self._stream.state_dict())
        if self._rows is not self._stream and _is_stateful(self._rows):
            state["iterator"] = self._rows.state_dict()
        return state

    def read(self, number: int, offset: int, count: int) -> list[Any]:
        """Read `count` rows from `offset` on in pass `number`. If there are fewer, the pass has ended."""
        if number != self._pass:
            # Copied, because the stream will go on to change what it is given.
            saved, self._saved, self._pass = copy.deepcopy(self._saved) or {}, None, number
            if not (offset and saved.get("sizes")):  # data that was changed in mid-epoch begins too
                return self._begin(number, offset, count, saved)
            self._find_place(number, offset, saved)
        if self._rows is None:
            return []
        if self._sizes[-1][1] != count:
            self._sizes.append((offset, count))
        return self._next(number, offset, count)

    def break_off(self) -> None:
        """End this pass as a restart would, since many streams begin a pass differently when just loaded."""
        rows, self._rows = self._rows, None
        if inspect.isgenerator(rows) and rows is not self._stream:
            rows.close()
        if rows is not None and self._has_state:
            self._stream.load_state_dict(copy.deepcopy(self._stream.state_dict()))

    def catch_up(self, state: dict[str, Any], is_broken_off: bool) -> None:
        """Give the stream the state that a worker's copy of it has reached."""
        # Hugging Face's would begin every later pass of that number there.
        is_wanted = "stream" in state and (is_broken_off or not is_hugging_face(self._stream))
        if is_wanted and not _same(state["stream"], self._stream.state_dict()):
            self._stream.load_state_dict(copy.deepcopy(state["stream"]))

    def _begin(self, number: int, offset: int, count: int, saved: dict[str, Any]) -> list[Any]:
        stream = self._stream
        if number and inspect.isgenerator(stream) and inspect.getgeneratorstate(stream) != "GEN_CREATED":
            raise self._used_up(number)
        self._sizes = [(offset, count)]
        is_loaded = self._has_state and "stream" in saved and not _same(saved["stream"], stream.state_dict())
        if is_loaded:  # before set_epoch, since this state is of the pass before
            stream.load_state_dict(copy.deepcopy(saved["stream"]))
        for is_first_try in (True, False):  # the stream may still stand at the end of that pass
            self._set_pass(number)
            self._rows = self._open(number)
            if rows := self._next(number, offset, count):
                return rows
            is_on_its_own = is_first_try and is_loaded and not hasattr(stream, "set_epoch")
            if is_on_its_own and not _same(saved["stream"], stream.state_dict()):
                _warn(
                    f"{self._name} ended its last pass a second time after load_state_dict(), which changed "
                    "its state, so this run may differ from an undisturbed one. Where the stream counts "
                    "a pass as done, have it reset its position too."
                )
        raise self._used_up(number) if number else OnwardError(f"{self._name} is empty. Check its source.")

    def _find_place(self, number: int, offset: int, saved: dict[str, Any]) -> None:
        stream, is_loaded = self._stream, self._has_state and "stream" in saved
        self._sizes = saved["sizes"]
        self._set_pass(number)
        if is_loaded:
            stream.load_state_dict(copy.deepcopy(saved["stream"]))
        self._rows = rows = self._open(number)
        # Making an iterator may have reset the stream, or drawn from its generator.
        if is_loaded and _is_stateful(rows) and not _same(saved["stream"], stream.state_dict()):
            stream.load_state_dict(saved["stream"])
        if "iterator" in saved and _is_stateful(rows):
            rows.load_state_dict(saved["iterator"])
        elif not is_loaded:
            self._read_past(number, offset)

    def _read_past(self, number: int, offset: int) -> None:
        """Read up to `offset` in the same portions as before, so that the same random numbers are drawn."""
        lack = "does not save its shuffle buffer" if _is_stateful(self._stream) else "has no state_dict()"
        done = offset - self._sizes[0][0]
        _warn(
            f"{self._name} {'had no state_dict() when it was saved' if self._has_state else lack}, so "
            f"{done:,} examples are read again to find its place. That takes as long as reading them did "
            "the first time."
        )
        spans = [
            range(start, stop, size) for (start, size), (stop, _) in pairwise([*self._sizes, (offset, 0)])
        ]
        now = seeds.now()
        reads = ((start, span.step) for span in spans for start in span)
        for step, (start, count) in enumerate(reads, now.step - sum(map(len, spans))):
            if not self._key:
                seeds.set_now(seeds.Moment(step, now.epoch))
            if len(self._next(number, start, count)) < count:
                raise OnwardError(
                    f"{self._name} ends before example {done:,}, where the run stands. Give the same data "
                    "as before."
                )
        seeds.set_now(now)

    def _set_pass(self, number: int) -> None:
        self._seed_globals("open stream", number)
        if hasattr(self._stream, "set_epoch"):
            with self._own_seeded("set epoch", number):
                self._stream.set_epoch(number)

    def _open(self, number: int) -> Any:
        with self._own_seeded("open stream", number):
            return iter(self._stream)

    def _next(self, number: int, offset: int, count: int) -> list[Any]:
        self._seed_globals("read stream", number, offset)
        # islice would call iter() on it, and a stream that is its own iterator may take that for a new pass.
        rows: list[Any] = []
        is_in_state = self._rows is not self._stream and _is_stateful(self._rows)
        own_seeded = nullcontext() if is_in_state else self._own_seeded("read stream", number, offset)
        with own_seeded, suppress(StopIteration):
            while len(rows) < count:
                rows.append(next(self._rows))
        if len(rows) < count:
            self._rows = None
        return rows

    def _seed_globals(self, purpose: str, *numbers: int) -> None:
        seed = seeds.current_seed() if self._seed is None else self._seed
        seeds.seed_globals(seed, purpose, *self._key, *numbers)

    def _own_seeded(self, purpose: str, *numbers: int) -> AbstractContextManager[None]:
        seed = seeds.current_seed() if self._seed is None else self._seed
        return self._generators.seeded(seed, purpose, *self._key, *numbers)

    def _used_up(self, number: int) -> OnwardError:
        return OnwardError(
            f"{self._name} does not start again for pass {number + 1}. Give an object whose __iter__ starts "
            "over each time, not a generator or an iterator."
        )


def _warn(message: str) -> None:
    warnings.warn(message, OnwardWarning, stacklevel=2)


def _is_stateful(holder: Any) -> bool:
    return all(hasattr(holder, method) for method in _PROTOCOL)


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, torch.Tensor):
        return torch.equal(a.cpu(), b.cpu())
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b)


def without_leftovers(state: Any) -> Any:
    """Drop the part of a Hugging Face stream's state that differs after a resume and is never used.

    A stage that reads ahead resumes from its source's previous state. It also reports a current one, which
    would make equal runs look unequal.
    """
    if type(state) is not dict:
        return state
    clean = {key: without_leftovers(value) for key, value in state.items()}
    if "examples_iterable" in clean and clean.get("previous_state"):
        clean["examples_iterable"] = clean["previous_state"]
    for sources in clean.keys() & {"ex_iterables", "previous_states"}:
        if type(clean[sources]) is list:
            clean[sources] = list(map(without_leftovers, clean[sources]))
    return clean


def _forgets_its_buffer(stream: Any) -> bool:
    """Tell whether it is a shuffled Hugging Face stream, whose state lacks the examples in its buffer."""
    stages = [getattr(stream, "_ex_iterable", None)]
    while stages:
        if (stage := stages.pop()) is not None:
            if type(stage).__name__ == "BufferShuffledExamplesIterable":
                return True
            stages += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return False
