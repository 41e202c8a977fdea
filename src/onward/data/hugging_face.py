"""Splits a Hugging Face stream among readers. It is imported only once such a stream has been given.

The stream is a chain of stages. Its shuffle, or else its source, is replaced by `_Windowed`, which can
resume. The stages below that run on each shard, and those above it on all that a reader reads.
"""

# ruff: noqa: SLF001

import copy
import inspect
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets.iterable_dataset import (  # type: ignore[import-untyped]
    IterableDataset,
    RebatchedArrowExamplesIterable,
    _BaseExamplesIterable,
    _convert_to_arrow,
)

from onward.data.shards import Chunks, Reader, Seeding, Sharded, Share, Window, Windows, in_lists, joined
from onward.data.streams import without_leftovers

_SHUFFLE, _INTERLEAVE = "BufferShuffledExamplesIterable", "InterleavedShardsExamplesIterable"
_SOURCES = ("ExamplesIterable", "ArrowExamplesIterable")
_CALLING = ("MappedExamplesIterable", "FilteredExamplesIterable")
_PASSING = ("RebatchedArrowExamplesIterable", "FormattedExamplesIterable", "SelectColumnsIterable")
_CHUNK = 64


def split(stream: Any) -> Sharded | None:
    """None where a stage needs to see the whole stream, as `take`, `skip` and `interleave_datasets` do."""
    if type(stream) is not IterableDataset or stream._distributed or stream._starting_state_dict:
        return None
    if re.search(r"\b(Audio|Video|Pdf)\([^)]*decode=True", repr(stream.features)):  # which cannot be pickled
        return None
    stages = [stream._ex_iterable]
    while hasattr(stages[-1], "ex_iterable"):
        stages.append(stages[-1].ex_iterable)
    *above, source = stages
    is_shuffled_once = [_kind(stage) for stage in above].count(_SHUFFLE) <= 1
    if _kind(source) in _SOURCES and source.num_shards and is_shuffled_once and all(map(_is_local, above)):
        return _Split(stream, stages)
    return None


def _kind(stage: Any) -> str:
    return type(stage).__name__


def _is_local(stage: Any) -> bool:
    if _kind(stage) not in _CALLING:
        return _kind(stage) in (*_PASSING, _SHUFFLE, _INTERLEAVE)
    sees_all = stage.with_indices or (stage.batched and (stage.batch_size or 0) <= 0)
    accumulates = getattr(stage, "is_batch_accumulate_arrow_table_function", False)
    return not (sees_all or accumulates or inspect.iscoroutinefunction(stage.function))


class _Split(Sharded):
    def __init__(self, stream: Any, stages: list[Any]) -> None:
        self._stream = stream
        *rest, self._source = stages
        kinds = list(map(_kind, rest))
        cut = kinds.index(_SHUFFLE) if _SHUFFLE in kinds else len(rest)
        self._above = rest[:cut]
        self._below = [stage for stage in rest[cut + 1 :] if _kind(stage) != _INTERLEAVE]
        self._mixed = rest[kinds.index(_INTERLEAVE)].max_input_shards if _INTERLEAVE in kinds else 1
        self._buffer = max(1, rest[cut].buffer_size) if _SHUFFLE in kinds else 0
        self._seed = int(copy.deepcopy(rest[cut].generator).integers(2**32)) if self._buffer else 0
        self.shards = self._source.num_shards
        shuffle = f"of {self._buffer} from {self._mixed} shards, with a seed that draws {self._seed}"
        self.identity = {"shards": self.shards, "stream's shuffle": shuffle if self._buffer else None}

    def open(self, share: Share, seeding: Seeding, mark: str | None) -> Reader:
        epoch, reader, readers = share
        # As `set_epoch` does, also to a stream that is not shuffled.
        source = self._source.shuffle_data_sources(np.random.default_rng(epoch)) if epoch else self._source
        own = seeding.within(epoch, 1, reader, self._seed)
        chunks = partial(self._chunks, source, seeding.within(epoch, 0))
        shards, mixed = range(reader, self.shards, readers), -(-self._mixed // readers)
        windows = partial(Windows, chunks, shards, mixed, self._buffer, own)
        stream = self._stream
        rows = IterableDataset(
            _stacked(self._above, _Windowed(windows, _stacked(self._below, source, own)), own),
            info=stream.info,
            split=stream.split,
            formatting=stream._formatting,
            token_per_repo_id=stream._token_per_repo_id,
        )
        if mark:
            rows.load_state_dict(json.loads(mark))
        return Reader(iter(rows), lambda: json.dumps(without_leftovers(rows.state_dict())))

    def _chunks(self, source: Any, seeding: Seeding, shard: int, place: Any) -> Chunks:
        source, seeding = source.shard_data_sources(self.shards, shard), seeding.within(shard)
        if generate := getattr(source, "generate_examples_fn", None):
            items = partial(seeding.within(-1).items, generate)
            source.generate_examples_fn = lambda **kwargs: items(partial(generate, **kwargs))
        stage = _stacked(self._below, source, seeding)
        stage._init_state_dict()
        if place:
            stage.load_state_dict(place)
        chunks = (t for _, t in stage.iter_arrow()) if stage.iter_arrow else in_lists(iter(stage), _CHUNK)
        return ((chunk, without_leftovers(stage.state_dict())) for chunk in chunks)


def _stacked(stages: list[Any], bottom: Any, seeding: Seeding) -> Any:
    """Put copies of the stages on `bottom`, with each call of the user's functions seeded by its index.

    A resume calls a function again on the examples of an unfinished batch or window, and must draw the same.
    """
    for depth, stage in enumerate(map(copy.copy, reversed(stages))):
        if isinstance(stage, RebatchedArrowExamplesIterable):
            stage.__class__ = _Rebatched
        stage.ex_iterable, bottom = bottom, stage
        if _kind(stage) in _CALLING:
            call = seeding.within(depth).calls(stage.function)
            stage.function, stage.with_indices = partial(_call_at_index, call, stage.function), True
    return bottom


def _call_at_index(call: Callable[..., Any], function: Any, /, *arguments: Any, **options: Any) -> Any:
    *inputs, index = arguments
    first = index if isinstance(index, int) else min(index, default=-1)
    return call(first, partial(function, *inputs, **options))


class _Rebatched(RebatchedArrowExamplesIterable):  # type: ignore[misc]
    """Gives the library's batches, with a state that does not show where a run was resumed."""

    def _init_state_dict(self) -> dict[str, Any]:
        source = self.ex_iterable._init_state_dict()
        self._state_dict: dict[str, Any] = {"examples_iterable": source, "previous_state": None, "used": 0}
        return self._state_dict

    def _iter_arrow(self) -> Iterator[Any]:
        source, state = self.ex_iterable, self._state_dict
        if state["previous_state"]:
            source.load_state_dict(state["previous_state"])
        before, used, parts, lack = source.state_dict(), state["used"], [], self.batch_size
        for _, table in source.iter_arrow() if source.iter_arrow else _convert_to_arrow(source, 1):
            while used < len(table):
                parts.append(part := table.slice(used, lack))
                used, lack = used + len(part), lack - len(part)
                if not lack:
                    state.update(previous_state=before, used=used)
                    yield 0, pa.concat_tables(parts, promote_options="permissive")
                    parts, lack = [], self.batch_size
            before, used = source.state_dict(), 0
        state.update(previous_state=before, used=0)
        if parts and not self.drop_last_batch:
            yield 0, pa.concat_tables(parts, promote_options="permissive")


class _Windowed(_BaseExamplesIterable):  # type: ignore[misc]
    """A stage that gives a reader's windows. `like` is a stage with the same types."""

    def __init__(self, windows: Callable[[str | None], Windows], like: Any) -> None:
        super().__init__()
        self._windows = windows
        self._like = like

    @property
    def iter_arrow(self) -> Any:
        return self._iter_arrow if self._like.iter_arrow else None

    @property
    def is_typed(self) -> Any:
        return self._like.is_typed

    @property
    def features(self) -> Any:
        return self._like.features

    @property
    def num_shards(self) -> int:
        return 1

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict: dict[str, Any] = {"mark": None, "given": 0}
        return self._state_dict

    def __iter__(self) -> Iterator[Any]:
        state, rows_of = self._state_dict, _keyed_rows if self._like.iter_arrow else joined
        for row, mark, given in self._windows(state["mark"]).rows(rows_of, state["given"]):
            state.update(mark=mark, given=given)
            yield row

    def _iter_arrow(self) -> Iterator[Any]:
        state = self._state_dict
        for window in (windows := self._windows(state["mark"])):
            state["mark"] = windows.mark()
            yield 0, _table(window)


def _table(window: Window) -> Any:
    table = pa.concat_tables(window.chunks, promote_options="permissive")
    return table if window.order is None else table.take(window.order)


def _keyed_rows(window: Window) -> list[Any]:
    return [(0, row) for row in _table(window).to_pylist()]
