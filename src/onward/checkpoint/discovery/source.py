"""What the user's code says about a name: where it is assigned, and from what."""

import os
import time
from collections.abc import Collection, Iterable
from functools import cached_property
from types import CodeType
from typing import Any

from onward.checkpoint.discovery.interpreter import Line, lines_of

_CLOCK_NAMES = {"time", "monotonic", "perf_counter", "process_time", "timer", "default_timer", "timestamp"}
_CLOCKS = {clock: clock() for clock in (time.time, time.monotonic, time.perf_counter)}
_START_UP_SECONDS, _DEADLINE_SECONDS = 600, 30 * 86_400
_RESTORED = {"step", "epoch", "batch_index", "state", "param_groups", "last_epoch"}
_MOVING = {"step", "param_groups", "last_epoch", "get_last_lr", "item"}


class Source:
    """Answers questions about the code that the loop can run. It reads that only when asked."""

    def __init__(self, codes: Collection[CodeType]) -> None:
        self.codes = codes

    def line_of(self, names: Iterable[Any]) -> str | None:
        """Give the place where the first of the names that is assigned anywhere is, as "train.py:12"."""
        for name in names:
            for code in self.codes:
                if line := next((line for line in lines_of(code) if name in line.writes), None):
                    return f"{os.path.basename(code.co_filename)}:{line.number}"
        return None

    def codes_that_write(self, name: Any) -> list[CodeType]:
        return [code for code in self.codes if any(name in line.writes for line in lines_of(code))]

    def is_clock_reading(self, name: Any, value: Any) -> bool:
        """A sum may lie near the monotonic clock by chance, so the code must also take it from a clock."""
        if type(value) is not float:
            return False
        if _CLOCKS[time.time] <= value <= time.time() and not value.is_integer():
            return True
        is_near = (
            first - min(first, _START_UP_SECONDS) <= value <= clock() + _DEADLINE_SECONDS
            for clock, first in _CLOCKS.items()
        )
        return name in self._from_clocks and any(is_near)

    def lines_that_read(self, name: str) -> list[Line]:
        return [
            line
            for code in self.codes
            if name in code.co_names
            for line in lines_of(code)
            if name in line.reads
        ]

    def is_literal(self, value: Any) -> bool:
        return any(type(value) is type(each) and value == each for each in self._literals)

    @cached_property
    def _literals(self) -> list[Any]:
        """The compiler makes one tuple of a list that is written out."""
        constants = [each for line in self._lines() for each in line.constants]
        return [*constants, *(item for each in constants if type(each) is tuple for item in each)]

    @cached_property
    def _from_clocks(self) -> set[str]:
        """The names that are given a clock's reading, at once or as a copy. Not differences of two."""
        lines = self._lines()
        direct = [line for line in lines if line.calls and line.reads & _CLOCK_NAMES]
        names = {name for line in direct for name in line.writes}
        names -= {name for line in direct if line.reads & (names - line.writes) for name in line.writes}
        copies = (line for line in lines if not line.calls and len(line.reads - {"self"}) == 1)
        return names | {name for line in copies if line.reads & names for name in line.writes}

    def _lines(self) -> list[Line]:
        return [line for code in self.codes for line in lines_of(code)]


def is_set_from_progress(name: str, code: CodeType, offset: int) -> bool:
    """Tell whether the code before `offset` gives a variable something that the steps move."""
    return any(line.reads & _MOVING for line in _lines_that_set(name, code, offset))


def is_set_plainly(name: str, code: CodeType, offset: int) -> bool:
    """Tell whether the code before `offset` gives a variable nothing that a restore could have changed."""
    lines = _lines_that_set(name, code, offset)
    conversions = {"float", "int", "get", "getenv"}
    return all(line.calls <= len(line.reads & conversions) and not line.reads & _RESTORED for line in lines)


def _lines_that_set(name: str, code: CodeType, offset: int) -> list[Line]:
    return [line for line in lines_of(code) if line.offset < offset and name in line.writes]
