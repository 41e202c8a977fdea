"""Runs functions one after another, each in a fork of this process, and passes stop signals on to them.

A fork gets nothing that an earlier one has left behind: no module's globals, no thread count, no compiled
graph and no GPU memory.
"""

import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import IO, Any, NamedTuple

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_DELIVERY_SECONDS = 0.2

Report = Callable[[Any], None]


class Ending(NamedTuple):
    """How a fork has ended."""

    status: int
    """As a shell gives it: 128 plus the number of a signal that killed it."""
    report: Any
    """What it reported last, or None."""


class Forks:
    """Runs one fork at a time, and notes the first stop signal that this process gets."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._child: int | None = None
        self._lifeline = os.pipe()
        self._noted = os.pipe()  # Python writes the number of each signal that the fork handles to it
        for end in self._noted:
            os.set_blocking(end, False)
        self._handlers = {number: signal.signal(number, self._pass_on) for number in _SIGNALS}

    def run(self, work: Callable[[Report], None]) -> Ending:
        """Call `work` in a fork, which then ends as a command does: its errors pass through the callers."""
        sys.stdout.flush()
        sys.stderr.flush()
        with tempfile.TemporaryFile() as file:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # until the fork has its own handlers
            if not (child := os.fork()):
                self._become_child()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                work(partial(_write, file))
                sys.exit(0)
            self._child = child
            if self.signal:
                os.kill(child, self.signal)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            self._child = None
            file.seek(0)
            report = None
            with suppress(EOFError, pickle.UnpicklingError):  # it was killed first
                report = pickle.load(file)
        return Ending(status if status >= 0 else 128 - status, report)

    def stop_listening(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _become_child(self) -> None:
        self.stop_listening()
        signal.set_wakeup_fd(self._noted[1], warn_on_full_buffer=False)
        os.close(self._lifeline[1])
        threading.Thread(target=self._end_with_the_parent, name="onward-grid", daemon=True).start()

    def _end_with_the_parent(self) -> None:
        """Or after a SIGKILL the point would train on, and keep its folder from the next start."""
        os.read(self._lifeline[0], 1)
        os.kill(os.getpid(), signal.SIGKILL)

    def _pass_on(self, number: int, _frame: FrameType | None) -> None:
        self.signal = self.signal or signal.Signals(number)
        if number == signal.SIGINT:
            # A terminal sends Ctrl-C to the fork too, which would take a second one as "do not save".
            time.sleep(_DELIVERY_SECONDS)
            with suppress(BlockingIOError):
                if number in os.read(self._noted[0], 2**16):
                    return
        if self._child:
            with suppress(ProcessLookupError):
                os.kill(self._child, number)


def _write(file: IO[bytes], report: Any) -> None:
    file.seek(0)
    pickle.dump(report, file)
    file.flush()
