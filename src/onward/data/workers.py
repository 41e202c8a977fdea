"""Loader processes that leave signals to their parent and never outlive it."""

import multiprocessing
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from onward.errors import OnwardError

# Schedulers and terminals signal the whole process group. A worker that died of it would take the
# parent down before it has saved.
_LEFT_TO_PARENT = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}


@dataclass
class _Calls(Dataset[Any]):
    function: Callable[[Any], Any]

    def __getitem__(self, argument: Any) -> Any:
        try:
            return self.function(argument)
        except OnwardError as refusal:  # the loader would bury its message in a traceback
            return refusal


@contextmanager
def map_in_workers(
    function: Callable[[Any], Any], arguments: Iterable[Any], workers: int
) -> Iterator[Iterator[Any]]:
    """Like `map`, with results in order, computed ahead by `workers` processes."""
    dismissed = multiprocessing.RawValue("b", 0)
    loader = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=arguments,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=partial(_start_worker, dismissed),
        generator=torch.Generator(),  # or starting the loader would draw from the global one
    )
    # Workers inherit the mask, so they are covered from their first instruction.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_PARENT)
    try:
        results = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # Also runs at exit, where multiprocessing would send SIGTERM and wait for ever.
    dismiss = weakref.finalize(loader, setattr, dismissed, "value", 1)
    try:
        yield map(_raise_refusal, results)
    finally:
        dismiss()


def _unchanged(result: Any) -> Any:
    return result


def _raise_refusal(result: Any) -> Any:
    if isinstance(result, OnwardError):
        raise result
    return result


def _start_worker(dismissed: Any, _number: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_PARENT)
    threading.Thread(target=_exit_when_unneeded, args=(dismissed,), daemon=True).start()


def _exit_when_unneeded(dismissed: Any) -> None:
    parent, starter = os.getppid(), multiprocessing.parent_process()
    while not dismissed.value and os.getppid() == parent and starter and starter.is_alive():
        time.sleep(0.05)
    os._exit(0)
