"""Signals and the time limit only leave a note, which the next step boundary acts on."""

import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from signal import Signals
from types import FrameType
from typing import Any

from onward.distributed import launch
from onward.metrics.progress import say

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_SCONTROL_SECONDS = 30
_WITNESS_SECONDS = 5.0  # SIGKILL usually follows SIGTERM after 30
_SAVE_IS_COMING = "Saving as soon as possible, then stopping. Another Ctrl-C leaves at once, without saving."


class Stopped(SystemExit):
    """The run has saved and stops. Left alone, it ends the process with 128 plus the signal's number."""


class Overdue(BaseException):
    """Ends the wait for a batch. Not an Exception, which a data set might catch."""


class Stops:
    """Notes a stop signal, or that the time limit is near."""

    def __init__(self, seconds: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # The margin is for what is not measured: a save that has not been tried yet, and the exit.
        self._deadline = math.inf if seconds is None else clock() + seconds - min(60.0, 1 + seconds / 20)
        self._asked: float | None = None
        self._longest_wait = self._last_wait = 0.0
        self._forgoes_witness = False
        self._interrupts = 0
        self._their_handlers: dict[signal.Signals, Any] = {}
        self._is_interrupting = False
        self.may_interrupt: Callable[[], bool] | None = None
        """Set while a batch is awaited."""
        self.signal: Signals | None = None
        self.is_agreed = False
        """All processes know of the signal."""

    @property
    def reason(self) -> str:
        assert self.signal is not None
        return "the time limit" if self.signal is signal.SIGALRM else self.signal.name

    @property
    def is_urgent(self) -> bool:
        return self._interrupts > 1

    def check_the_clock(self, longest_save: float) -> None:
        """Ask for a stop if the next chance may come too late."""
        now = self._clock()
        self._last_wait, self._asked = 0.0 if self._asked is None else now - self._asked, now
        self._longest_wait = max(self._longest_wait, self._last_wait)
        # Twice, since the last save may have to wait for one that is under way.
        if self.signal is None and now + self._longest_wait + 2 * longest_save >= self._deadline:
            self.signal = signal.SIGALRM

    def is_wanted_now(self, longest_save: float) -> bool:
        """Tell, on any thread, whether a signal has come or the time is up."""
        if self.signal is None and self._clock() + 2 * longest_save >= self._deadline:
            self.signal = signal.SIGALRM
        return self.signal is not None

    def interrupt(self) -> bool:
        """From another thread, have `Overdue` raised in the main one, if that awaits a batch and may stop."""
        if can := self.may_interrupt is not None and signal.getsignal(signal.SIGUSR1) == self._note:
            self._is_interrupting = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
        return can

    def forgo_witness(self) -> None:
        """Rule out a witness step, since a stop has cut work short that a resume would do first."""
        self._forgoes_witness |= self.is_agreed

    @property
    def has_time_for_a_witness(self) -> bool:
        is_patient = self.signal in (signal.SIGTERM, signal.SIGUSR1) and not self._forgoes_witness
        return is_patient and self._last_wait < min(_WITNESS_SECONDS, (self._deadline - self._clock()) / 2)

    def agree(self, signals: Collection[Signals | None]) -> None:
        """Take the first signal that any process has had."""
        self.signal = next(filter(None, signals), self.signal)
        self.is_agreed = any(signals)

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._their_handlers = {number: signal.signal(number, self._note) for number in _SIGNALS}

    def stop_listening(self) -> None:
        if threading.current_thread() is not threading.main_thread() or not self._their_handlers:
            return
        if self.signal not in (None, signal.SIGINT) and (_slurm_job() or launch.is_under_torchrun()):
            # Both repeat a signal, and a requeue brings SIGTERM. That must not cut short the requeue or
            # the user's clean-up. Both follow up with SIGKILL, so nothing can hang on this.
            self._their_handlers |= dict.fromkeys((signal.SIGTERM, signal.SIGUSR1), signal.SIG_IGN)
        if self.signal:
            launch.forgo_restarts(self.signal)
        while self._their_handlers:
            number, handler = self._their_handlers.popitem()
            if signal.getsignal(number) == self._note:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGUSR1 and self._is_interrupting:
            self._is_interrupting = False
            if self.may_interrupt and self.may_interrupt():
                raise Overdue
            return
        # Only Ctrl-C escalates. SLURM sends SIGTERM twice as a matter of course.
        self._interrupts += number == signal.SIGINT
        if number == signal.SIGINT and self.is_urgent:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            with suppress(RuntimeError):  # the signal has come in the middle of another print
                say(_SAVE_IS_COMING)
        # SIGTERM has the last word, or a job that is cancelled as it saves would requeue itself.
        if self.signal is None or number == signal.SIGTERM:
            self.signal = signal.Signals(number)


def slurm_seconds_left() -> float | None:
    """Give the time until the job's end. One that has passed was put off since, and is not known."""
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    return left if end.isdecimal() and (left := int(end) - time.time()) > 0 else None


def is_restarted_by_others() -> bool:
    return launch.is_under_torchrun() or bool(_slurm_job() or os.environ.get("KUBERNETES_SERVICE_HOST"))


def requeue_slurm_job() -> None:
    if not (job := _slurm_job()):
        return
    say(f"Asking SLURM to requeue job {job}.")
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=_SCONTROL_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        say(f"Job {job} was not requeued ({error}). The run is saved: submit the same script again.")


def _slurm_job() -> str | None:
    # One task of an array has the array's own number, which would name them all.
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID", ""), os.environ.get("SLURM_ARRAY_TASK_ID", "")
    if array.isdecimal() and task.isdecimal():
        return f"{array}_{task}"
    return job if (job := os.environ.get("SLURM_JOB_ID", "")).isdecimal() else None
