"""Closes a run as the process ends, and sees that an error which Python would ignore still counts."""

import atexit
import os
import sys
from collections.abc import Callable
from functools import cache
from traceback import walk_tb
from types import FrameType, TracebackType

from onward.checkpoint.users_code import is_users_code
from onward.distributed.launch import is_first_to_tell
from onward.errors import OnwardError
from onward.metrics.progress import say
from onward.run.stops import Stopped


class Exit:
    """Closes a run at the exit, and holds an error until it can be raised."""

    def __init__(self, close: Callable[[], None], note_failure: Callable[[Exception], None]) -> None:
        self._close = close
        self._note_failure = note_failure
        self._put_off: BaseException | None = None
        self._earlier_error = getattr(sys, "last_value", None)
        atexit.register(self._at_exit)

    def cancel(self) -> None:
        if self._put_off is None:
            atexit.unregister(self._at_exit)

    def put_off(self, error: BaseException) -> None:
        """For an error that arises where Python cannot raise it. The next call of the `Run` does."""
        self.cancel()
        if self._put_off is None:
            self._put_off = error
            atexit.register(self._at_exit)

    def raise_put_off(self) -> None:
        if error := self._put_off:
            self._put_off = None
            raise error

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None)  # of an exception that ends the process
        if isinstance(error, Exception) and error is not self._earlier_error and not hasattr(sys, "ps1"):
            self._note_failure(error)
        try:
            self._close()
            self.raise_put_off()
        except (OnwardError, Stopped) as last:  # Python would print it, and exit with 0 all the same
            if isinstance(last, OnwardError):
                say(str(last))
            sys.stdout.flush()
            os._exit(last.exit_status if isinstance(last, OnwardError) else int(last.code or 1))


@cache
def show_errors_briefly() -> None:
    """Have an uncaught `OnwardError` show its message and the user's line, not Onward's insides."""
    show = sys.excepthook

    def brief(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not isinstance(error, OnwardError):
            show(kind, error, traceback)
        elif is_first_to_tell(error):
            places = [f"{f.f_code.co_filename}:{n}: " for f, n in walk_tb(traceback) if _is_users(f)]
            print(*places[-1:], error, sep="", file=sys.stderr)

    sys.excepthook = brief


def _is_users(frame: FrameType) -> bool:
    return is_users_code(frame.f_code, frame.f_globals)
