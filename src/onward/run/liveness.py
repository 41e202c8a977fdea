"""Tells, from another thread, whether the main thread is getting anywhere, and where it stands."""

import sys
import threading
import time
import traceback
from contextlib import suppress
from types import FrameType
from typing import Any

import torch

_BUSY_SHARE = 0.05  # of a core. Idle loader workers take less.
_COLLECTIVES = ("torch.distributed", "onward.distributed")


class Liveness:
    """Looks at the main thread again and again. Any sign of work counts, so that doubt ends no job."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._place: Any = None
        has_clock = hasattr(time, "pthread_getcpuclockid")
        self._clock = time.pthread_getcpuclockid(self._thread) if has_clock else time.CLOCK_MONOTONIC
        self._own_seconds = self._helpers_seconds = self._moved_at = 0.0

    def has_moved(self, is_training: bool) -> bool:
        frames, now = self._frames(), time.monotonic()
        # A loader wakes every few seconds as it waits, so there only a new call counts.
        waiting = next((each for each in frames if _waits_for_a_worker(each)), None)
        place = waiting or [(each.f_code, each.f_lasti) for each in frames]
        own, helpers = time.clock_gettime(self._clock) if frames else now, _helpers_seconds(self._thread)
        # A wait for a GPU spins.
        has_run = own != self._own_seconds and not (waiting or (is_training and torch.cuda.is_initialized()))
        is_served = abs(helpers - self._helpers_seconds) > _BUSY_SHARE * (1 + now - self._moved_at)
        if has_moved := bool(place != self._place or has_run or is_served):
            self._helpers_seconds, self._moved_at = helpers, now
        self._place, self._own_seconds = place, own
        return has_moved

    def forget(self) -> None:
        self._place = None

    def awaits_others(self) -> bool:
        frames = self._frames()
        return bool(frames) and str(frames[0].f_globals.get("__name__")).startswith(_COLLECTIVES)

    def is_attended(self) -> bool:
        """Tell whether a person is at hand: at a terminal, in a notebook or in a debugger."""
        in_pdb = any(each.f_globals.get("__name__") in ("bdb", "pdb") for each in self._frames())
        with suppress(ValueError, AttributeError):
            in_pdb |= sys.stdin.isatty()
        return in_pdb or bool({"ipykernel", "pydevd", "debugpy"} & sys.modules.keys())

    def _frames(self) -> list[FrameType]:
        """The innermost first."""
        frame = sys._current_frames().get(self._thread)
        return [each for each, _ in traceback.walk_stack(frame)] if frame else []


def all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(number, number)}:\n{''.join(traceback.format_stack(frame))}"
        for number, frame in sys._current_frames().items()
    )


def _waits_for_a_worker(frame: FrameType) -> bool:
    return (
        frame.f_code.co_name == "_get_data"
        and frame.f_globals.get("__name__") == "torch.utils.data.dataloader"
    )


def _helpers_seconds(main: int) -> float:
    """Add up the processor time of the script's other threads, and of all child processes."""
    import psutil

    others = (
        each for each in threading.enumerate() if each.ident != main and not each.name.startswith("onward-")
    )
    numbers = {each.native_id for each in others}
    total = sum(psutil.Process().cpu_times()[2:4])
    with suppress(psutil.Error):
        total += sum(
            each.user_time + each.system_time for each in psutil.Process().threads() if each.id in numbers
        )
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += sum(child.cpu_times()[:4])
    return float(total)
