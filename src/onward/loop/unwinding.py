"""Tells a `break` from an exception.

Either way Python only lets go of the loop's iterator. What differs is the instruction that does so: a
`break` or `return` pops the iterator, while an exception leaves the frame at the instruction that raised.
"""

import dis
from types import FrameType

_LETS_GO = ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR", "RETURN_", "DELETE_", "STORE_FAST", "STORE_NAME")
_SUSPENDED = ("YIELD_VALUE", "RESUME")


def is_unwinding(frame: FrameType | None) -> bool:
    """`frame` is the one that has let go. Generators in between, such as tqdm's, are being closed."""
    while frame is not None and _instruction(frame).startswith(_SUSPENDED):
        frame = frame.f_back
    return frame is None or not _instruction(frame).startswith(_LETS_GO)


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]
