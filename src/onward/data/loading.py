"""Turns example numbers into batches, with the same bytes in a worker as in the main process."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from onward import seeds
from onward.data.own_generators import OwnGenerators
from onward.data.plan import rows_of
from onward.data.workers import map_in_workers, show_dataset
from onward.errors import OnwardError

Collate = Callable[[list[Any]], Any]
Marks = Callable[[], dict[str, Any]]
"""For each thing that a worker must not change, a value that differs once it has."""
# index_select copies whole rows, several times faster than indexing, but does not know every type.
_SELECTABLE = (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int32, torch.uint8)


class Request(NamedTuple):
    """The batches to load for one step. Each is seeded by (purpose, number, its slice)."""

    purpose: str
    number: int
    moment: seeds.Moment
    slices: dict[int, list[int]]


@contextmanager
def one_thread() -> Iterator[None]:
    """Use one CPU thread, as a worker does, because CPU kernels split their sums by the thread count."""
    if (threads := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


@contextmanager
def leaving_alone(marks: Marks) -> Iterator[None]:
    """Refuse a worker's work if it has drawn from a tracked generator."""
    before = marks()
    yield
    if changed := [name for name, mark in marks().items() if mark != before[name]]:
        raise OnwardError(
            f"{changed[0]} is drawn from in a loader worker, whose copy of it no checkpoint holds. In a "
            "data set or collate, draw from the global generators or from onward.generator()."
        )


@dataclass
class Loader:
    """Fetches and collates the batches of requests, in this process or in workers."""

    dataset: Any
    collate: Collate | None
    seed: int
    workers: int
    marks: Marks = dict
    generators: OwnGenerators = field(default_factory=OwnGenerators)
    worker_init: Callable[[int], None] | None = None
    is_batched: bool = True
    """If not, each batch is one item of the data set, whatever its key."""
    _is_started: bool = False

    def __post_init__(self) -> None:
        if self.collate is not None and not callable(self.collate):
            raise OnwardError(f"collate must be a function of a list of examples, not {self.collate!r}.")

    def load(self, requests: Iterable[Request]) -> Generator[dict[int, Any], None, None]:
        """Yield each request's batches, by slice. Workers start at the first request and run ahead."""
        if self.workers:
            with map_in_workers(self._in_worker, requests, self.workers) as loaded:
                yield from loaded
        elif self._is_only_tensors(self.dataset) or self._is_only_rows(self.dataset):
            # No code of the user's runs, so there is nothing to seed.
            for request in requests:
                yield {
                    index: self._fetch(self.dataset, examples) for index, examples in request.slices.items()
                }
        else:
            yield from map(self._on_one_thread, requests)

    def _in_worker(self, request: Request) -> dict[int, Any]:
        if not self._is_started:
            self._is_started = True
            number = show_dataset(self.dataset)
            if self.worker_init:
                self.worker_init(number)
                self.generators.look_again()
        with leaving_alone(self.marks):
            return self._load_seeded(request)

    def _on_one_thread(self, request: Request) -> dict[int, Any]:
        with one_thread():
            return self._load_seeded(request)

    def _load_seeded(self, request: Request) -> dict[int, Any]:
        seeds.set_now(request.moment)
        batches = {}
        for index, examples in request.slices.items():
            seeds.seed_globals(self.seed, request.purpose, request.number, index)
            with self.generators.seeded(self.seed, request.purpose, request.number, index):
                batches[index] = self._fetch(self.dataset, examples)
        return batches

    def _is_only_rows(self, dataset: Any) -> bool:
        if type(dataset) is Subset:
            return self._is_only_rows(dataset.dataset)
        return self.collate is None and type(dataset) in (list, tuple)

    def _is_only_tensors(self, dataset: Any) -> bool:
        if type(dataset) is Subset:
            return self._is_only_tensors(dataset.dataset)
        is_array = (
            type(dataset) in (np.ndarray, np.memmap)
            and dataset.dtype.kind in "biuf"
            and dataset.dtype.isnative
        )
        return self.collate is None and (is_array or type(dataset) in (TensorDataset, Tensor))

    def _fetch(self, dataset: Any, examples: list[int]) -> Any:
        if not self.is_batched and self.collate:
            return self.collate([dataset[examples[0]]])
        if type(dataset) is Subset:
            return self._fetch(dataset.dataset, [dataset.indices[i] for i in examples])
        if self._is_only_tensors(dataset):  # the same batch as from stacking row by row, many times faster
            places = np.array(examples, np.int64)
            if isinstance(dataset, np.ndarray):
                return torch.from_numpy(np.ascontiguousarray(dataset[places]))
            if isinstance(dataset, Tensor):
                return _rows(dataset, places)
            return [_rows(tensor, places) for tensor in dataset.tensors]
        return (self.collate or default_collate)(rows_of(dataset, examples))


def _rows(tensor: Tensor, places: Any) -> Tensor:
    if tensor.is_cpu and tensor.layout is torch.strided and tensor.dtype in _SELECTABLE and places.min() >= 0:
        return tensor.index_select(0, torch.from_numpy(places)).contiguous()
    return tensor[torch.from_numpy(places)].contiguous()
