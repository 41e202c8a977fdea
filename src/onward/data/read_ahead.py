"""Reads a stream ahead in a worker process.

A thread would share the global generators with the step, so what either drew would depend on timing.
"""

# ruff: noqa: SLF001

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data._utils import worker

from onward import seeds
from onward.data.loading import Marks, leaving_alone
from onward.data.sending import pack_rows
from onward.data.workers import map_in_workers


@contextmanager
def reading_ahead(
    read: Callable[[Any], Any], arguments: Iterable[Any], marks: Marks
) -> Iterator[Iterator[Any]]:
    """Map `read` over `arguments` in one worker, so that it may keep a stream open between calls."""
    with map_in_workers(_InWorker(read, marks), arguments, 1) as results:
        yield map(pickle.loads, results)


@dataclass
class _InWorker:
    read: Callable[[Any], Any]
    marks: Marks

    def __call__(self, argument: Any) -> bytes:
        # A stream that finds itself in a worker may shard or seed itself, and so give other examples.
        info, worker._worker_info = worker._worker_info, None
        try:
            with seeds.cpu_generators_only(), leaving_alone(self.marks):
                return pack_rows(self.read(argument))
        finally:
            worker._worker_info = info
