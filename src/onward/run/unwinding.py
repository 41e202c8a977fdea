"""Tells whether the user's `for` was left, and whether by a `break` or by an exception.

Python says neither. It only lets go of the loop's iterator, and not even that while a variable holds it.
So this reads the bytecode around the place where the user's code stands.
"""

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType

_LEAVES_THE_LOOP = ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR", "RETURN_")
_CLEARS_A_VARIABLE = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF", "DELETE_")
_SUSPENDED = ("YIELD_VALUE", "RESUME")


class Consumer:
    """The code that takes a loop's items, as it stood when it took the first."""

    def __init__(self) -> None:
        # Not the frames themselves, which would keep the loop alive.
        self._offsets = {_key(frame): frame.f_lasti for frame in _stack()}

    def has_left(self) -> bool:
        """Whether the code now running stands outside the `for`. False where there is no `for`."""
        if (frame := self._innermost()) is None:
            return False
        first = _instructions(frame.f_code).get(self._offsets[_key(frame)])
        return bool(first and first.opname == "FOR_ITER" and not first.offset <= frame.f_lasti < first.argval)

    def is_unwinding(self) -> bool:
        """Whether an exception is why the iterator is being let go of."""
        frame = self._innermost()
        if frame is None or _name_at(frame.f_code, self._offsets[_key(frame)]) != "FOR_ITER":
            return self.may_have_caught()
        name = _name_at(frame.f_code, frame.f_lasti)
        if name.startswith(_CLEARS_A_VARIABLE):
            return self.may_have_caught()
        return not name.startswith(_LEAVES_THE_LOOP) or _ends_a_handler(frame.f_code, frame.f_lasti)

    def may_have_caught(self) -> bool:
        """Whether a `try` that was around the loop has been left."""
        if (frame := self._innermost()) is None:
            return False
        around_the_loop = _handlers(frame.f_code, self._offsets[_key(frame)])
        return bool(around_the_loop - _handlers(frame.f_code, frame.f_lasti))

    def _innermost(self) -> FrameType | None:
        """Generators in between, such as tqdm's, do not count while they are being closed."""
        known = (frame for frame in _stack() if _key(frame) in self._offsets)
        return next((f for f in known if not _name_at(f.f_code, f.f_lasti).startswith(_SUSPENDED)), None)


def _stack() -> Iterator[FrameType]:
    """The frames of the caller's code, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def _key(frame: FrameType) -> tuple[int, CodeType]:
    return id(frame), frame.f_code


def _name_at(code: CodeType, offset: int) -> str:
    return dis.opname[code.co_code[offset]]


@lru_cache(16)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    return {each.offset: each for each in dis.get_instructions(code)}


def _handlers(code: CodeType, offset: int) -> set[int]:
    """Where the `except` and `finally` blocks that cover an instruction begin. A `with` is not counted."""
    entries, found = dis.Bytecode(code).exception_entries, set[int]()  # type: ignore[attr-defined]
    while (
        entry := next((e for e in entries if e.start <= offset < e.end), None)
    ) and entry.target not in found:
        found.add(offset := entry.target)
    return {
        at
        for at in found
        if _name_at(code, at) == "PUSH_EXC_INFO" and _name_at(code, at + 2) != "WITH_EXCEPT_START"
    }


def _ends_a_handler(code: CodeType, offset: int) -> bool:
    """As in `except MemoryError: break`. The end of another iterator is no failure."""
    before = [each for each in _instructions(code).values() if each.offset < offset][::-1]
    names = [each.opname for each in before]
    if "POP_EXCEPT" not in names[:1] and not (names[0].startswith("DELETE_") and "POP_EXCEPT" in names[:5]):
        return False
    return all(each.argval != "StopIteration" for each in before[: names.index("PUSH_EXC_INFO")])
