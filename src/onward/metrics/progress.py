"""Shows progress and messages on standard error: a bar on a terminal, and plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

_BAR_SECONDS = 0.1
_LINE_SECONDS = 10.0
_is_muted = _is_hushed = False


def mute(is_muted: bool) -> None:
    """Turn all output of this process off or on. With several, only rank 0 prints."""
    global _is_muted
    _is_muted = is_muted


@contextmanager
def hushed() -> Iterator[None]:
    """Show progress and nothing else, for a run in a scratch folder."""
    global _is_hushed
    _is_hushed = True
    try:
        yield
    finally:
        _is_hushed = False


def say(message: str) -> None:
    if not _is_hushed:
        _print(message)


def _print(message: str) -> None:
    if _is_muted:
        return
    try:
        print(message, file=sys.stderr, flush=True)
    except BrokenPipeError:
        # A signal to the whole job also ends the `tee` that reads this, and the run still has to save.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


def format_values(values: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {v:.4g}" if isinstance(v, float) else f"{name} {v}" for name, v in values.items()
    )


def printable(text: str) -> str:
    """Escape line breaks and the control characters that a terminal would obey."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def aligned(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


class Progress:
    """Shows the step, the time left and the latest values, no more often than a reader can use."""

    def __init__(self, first: int, total: int | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._first = first
        self._total = total
        self._clock = clock
        self._began: float | None = None
        self._shown = clock()
        self._bar: Any = None
        if sys.stderr.isatty() and not _is_muted and os.environ.get("TERM") not in ("dumb", "unknown"):
            from rich.console import Console
            from rich.progress import BarColumn, TextColumn
            from rich.progress import Progress as Bar

            # With no refresh thread, which could hold a lock at the moment a loader worker is forked.
            text = TextColumn("{task.description}", markup=False)
            self._bar = Bar(
                BarColumn(20),
                text,
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=sys.stdout.isatty(),  # else a task's prints would miss the file they go to
            )
            self._task = self._bar.add_task("", total=total, completed=first)
            self._bar.start()
            self._bar.console.show_cursor(True)  # a kill would leave it hidden

    def show(self, step: int, values: Mapping[str, Any]) -> None:
        now = self._clock()
        if self._began is None:  # the first step also waits for set-up and the first validation
            self._began, self._first = now, step
        if step != self._total and now - self._shown < (_BAR_SECONDS if self._bar else _LINE_SECONDS):
            return
        self._shown = now
        pace = (now - self._began) / max(1, step - self._first)
        way = ""  # the length of a stream is not known
        if self._total is not None:
            left = timedelta(seconds=round(pace * max(0, self._total - step)))
            way = f"/{self._total}  {left} left" if step > self._first else f"/{self._total}"
        line = f"step {step}{way}  {format_values(values)}".rstrip()
        if self._bar:
            self._bar.update(self._task, completed=step, description=line, refresh=True)
        else:
            _print(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
