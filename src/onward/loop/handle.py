"""The iterator that the user's `for` gets. Python tells it of a `break` only by letting go of it."""

import sys
from collections.abc import Generator, Iterator
from typing import Any

from onward.loop.boundary import Boundary
from onward.loop.unwinding import is_unwinding

Loop = Generator[Any, None, None]


class Handle:
    def __init__(self, loop: Loop, boundary: Boundary) -> None:
        self._loop = loop
        self._boundary = boundary
        self.was_left = False

    def __next__(self) -> Any:
        self.was_left = False
        return next(self._loop)

    def __iter__(self) -> Iterator[Any]:
        """Belongs to one `for` alone, so it sees a `break` even while a progress bar holds the handle."""
        self.was_left = False
        try:
            for item in self._loop:  # noqa: UP028, since `yield from` would close the loop
                yield item
        except GeneratorExit:
            self.was_left = True
            self._boundary.was_interrupted |= is_unwinding(sys._getframe().f_back)
            if self._boundary.ended_for_good:
                self.close()
            raise
        except Exception:
            self._boundary.was_interrupted = True
            raise

    def close(self) -> None:
        try:
            self._loop.close()
        except BaseException as error:  # which Python would print and ignore
            self._boundary.exit.put_off(error)

    __del__ = close
