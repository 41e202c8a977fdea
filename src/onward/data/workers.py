"""Runs loader workers, which leave signals to their parent and never outlive it."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from multiprocessing import resource_tracker
from types import ModuleType
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, Dataset, get_worker_info

from onward.data.sending import PickleFile, pack_result
from onward.errors import OnwardError

# Schedulers and terminals signal the whole process group. A worker that died of it would take the
# parent down before it has saved.
_LEFT_TO_PARENT = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
SHOW_STACK = signal.SIGUSR2
_awaited: tuple[int, int] | None = None


@dataclass
class _Calls(Dataset[bytes]):
    """Calls a function in a worker, and pickles its result or its error.

    A DataLoader would wait for ever for a result that its queue could not pickle.
    """

    function: Callable[[Any], Any]

    def __getitem__(self, argument: Any) -> bytes:
        try:
            result = self.function(argument)
        except OnwardError as error:  # the loader would bury its message in a traceback
            result = error
        except Exception:
            result = ExceptionWrapper(where="in a loader worker")
        try:
            return pack_result(result)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if isinstance(result, ExceptionWrapper):  # of a class that is local to a function
                result.exc_type = RuntimeError
                return pack_result(result)
            cure = "Make it of tensors, plain values and classes from a file's top level, or set workers=0."
            return pack_result(OnwardError(f"A batch cannot be sent from its loader worker: {error}. {cure}"))


@dataclass
class _SentFunction:
    """Carries a function to a spawned worker, and unpickles it at the first call, where errors are shown."""

    unpack: Any
    default_dtype: torch.dtype
    function: Callable[[Any], Any] | None = None

    def __call__(self, argument: Any) -> Any:
        if self.function is None:
            torch.set_default_dtype(self.default_dtype)
            try:
                self.function = self.unpack()
            except Exception as error:
                raise _cannot_be_sent(error) from None
        return self.function(argument)


@contextmanager
def map_in_workers(
    function: Callable[[Any], Any], arguments: Iterable[Any], workers: int
) -> Iterator[Iterator[Any]]:
    """Map `function` over `arguments` in order, computed ahead by `workers` processes."""
    context = _context()
    should_exit = context.RawValue("b", 0)
    with ExitStack() as starting:
        if context.get_start_method() != "fork":
            function = _SentFunction(
                starting.enter_context(closing(_packed(function))), torch.get_default_dtype()
            )
            starting.enter_context(_main_hidden())
            with _signals_blocked():  # apart, because starting it unblocks them
                resource_tracker.ensure_running()
        loader = DataLoader(
            _Calls(function),
            batch_size=None,
            sampler=arguments,
            num_workers=workers,
            collate_fn=_unchanged,
            worker_init_fn=partial(_start_worker, should_exit),
            multiprocessing_context=context,
            generator=torch.Generator(),  # or starting the loader would draw from the global one
        )
        with _signals_blocked():  # workers inherit the mask, so they are covered from their first instruction
            earlier = set(threading.enumerate())
            results = iter(loader)
            feeders = set(threading.enumerate()) - earlier
    # Also runs at exit, where multiprocessing would send SIGTERM and wait for ever.
    stop_workers = weakref.finalize(loader, setattr, should_exit, "value", 1)
    try:
        yield _in_order(results)
    finally:
        stop_workers()
        if context.get_start_method() != "fork":
            # One that the exit cuts off as it frees a semaphore would have Python warn of a leak.
            for feeder in feeders:
                weakref.finalize(feeder, _await_thread, weakref.ref(feeder))


def _await_thread(reference: weakref.ref[threading.Thread]) -> None:
    """This runs at exit, for a thread that is still there."""
    if thread := reference():
        thread.join(0.5)


def awaited_worker() -> tuple[int, int] | None:
    """Give the number and the pid of the worker whose result is being waited for."""
    return _awaited


def _in_order(results: Any) -> Iterator[Any]:
    global _awaited
    for worker in cycle([(number, each.pid) for number, each in enumerate(results._workers)]):
        _awaited = worker
        try:
            packed = next(results, None)
        finally:
            _awaited = None
        if packed is None:
            return
        yield _unpacked(packed)


def show_dataset(dataset: Any) -> int:
    """In a worker, have `get_worker_info()` give the user's data set. Return the worker's number."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", dataset)
    return int(info.id)


def _context() -> Any:
    """Choose between fork and spawn.

    Linux forks on every Python, unless the program has chosen otherwise: it is quick and copies nothing. A
    fork server is never used, since a signal to the process group would end it, and its workers with it.
    """
    default = multiprocessing.get_all_start_methods()[0]
    chosen = multiprocessing.get_start_method(allow_none=True) or default
    forks = chosen == "fork" or (sys.platform == "linux" and chosen == default)
    return multiprocessing.get_context("fork" if forks else "spawn")


def _packed(function: Callable[[Any], Any]) -> PickleFile:
    try:
        return PickleFile(function)
    except OSError as error:
        raise OnwardError(
            f"The data set cannot be written to {tempfile.gettempdir()} for its loader workers: "
            f"{error.strerror or error}. Set TMPDIR to a folder with room for it, or set workers=0."
        ) from None
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise _cannot_be_sent(error) from None


def _cannot_be_sent(error: Exception) -> OnwardError:
    return OnwardError(
        f"The data set or collate cannot be sent to a loader worker ({type(error).__name__}: {error}). "
        "Workers are spawned here, so all that they use must be pickled. Open files and connections at "
        "the first read and leave them out in __getstate__, or set workers=0, which gives the same batches."
    )


@contextmanager
def _main_hidden() -> Iterator[None]:
    """Hide `__main__`, or each worker would run the script again, and one with no guard would train there."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextmanager
def _signals_blocked() -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_LEFT_TO_PARENT, SHOW_STACK})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _unchanged(result: Any) -> Any:
    return result


def _unpacked(packed: bytes) -> Any:
    result = pickle.loads(packed)
    if isinstance(result, ExceptionWrapper):
        result.reraise()
    if isinstance(result, OnwardError):
        raise result
    return result


def _start_worker(should_exit: Any, _number: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_PARENT)
    faulthandler.register(SHOW_STACK, 2, all_threads=False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {SHOW_STACK})  # which until now would have ended it
    threading.Thread(target=_exit_when_unneeded, args=(should_exit,), daemon=True).start()


def _exit_when_unneeded(should_exit: Any) -> None:
    parent, starter = os.getppid(), multiprocessing.parent_process()
    while not should_exit.value and os.getppid() == parent and starter and starter.is_alive():
        time.sleep(0.05)
    os._exit(0)
