"""All that depends on CPython's insides: reading bytecode, writing a frame's variables, moving a counter."""

import ctypes
import dis
import gc
import inspect
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import compress, islice
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple

from onward.errors import OnwardError

_VARIABLES = ("FAST", "NAME", "GLOBAL", "DEREF", "CLOSURE")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "WITH_EXCEPT_START")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_WORD = ctypes.sizeof(ctypes.c_ssize_t)
# The places of the counters, in words after the object's header.
_COUNTERS: dict[type, tuple[int, ...]] = {enumerate: (0,), islice: (1, 4)}


class Line(NamedTuple):
    """What one line of code does with names, of variables and attributes alike."""

    number: int
    offset: int
    reads: set[str]
    writes: set[str]
    calls: int
    constants: list[Any]


@lru_cache(256)
def live_variables(code: CodeType, offset: int, may_leave: bool) -> frozenset[str]:
    """Name what the code after `offset` may read before it assigns it.

    A `for` is taken to run at least once. The one at `offset` may also end now, if `may_leave`.
    """
    instructions = list(dis.get_instructions(code))
    offsets = [each.offset for each in instructions]
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    def index_at(at: int) -> int:
        return bisect_right(offsets, at) - 1

    def following(index: int) -> list[int]:
        each = instructions[index]
        caught = [index_at(entry.target) for entry in handlers if entry.start <= each.offset < entry.end]
        if each.opname == "WITH_EXCEPT_START":  # hardly any context manager swallows an exception
            return []
        if each.opname == "GET_ITER":
            after = index + 1 + (instructions[index + 1].opname == "EXTENDED_ARG")
            if instructions[after].opname == "FOR_ITER":
                return [after + 1, *caught]
        jumps = [index_at(each.argval)] if each.opcode in dis.hasjrel else []
        goes_on = each.opname not in (*_ENDS, *_ALWAYS_JUMPS) and index + 1 < len(instructions)
        return [*[index + 1] * goes_on, *jumps, *caught]

    start = index_at(offset)
    stays = instructions[start].opname == "FOR_ITER" and not may_leave
    # What is surely assigned on every way to an instruction. That only shrinks, so the search ends.
    assigned = dict.fromkeys([start + 1] if stays else following(start), frozenset[str]())
    waiting, live = set(assigned), set[str]()
    while waiting:
        waiting.remove(index := min(waiting))
        known = assigned[index]
        for is_write, name in _accesses(instructions[index]):
            if is_write:
                known |= {name}
            elif name not in known:
                live.add(name)
        for after in following(index):
            if (merged := known & assigned.get(after, known)) != assigned.get(after):
                assigned[after] = merged
                waiting.add(after)
    return frozenset(live)


@lru_cache(4096)
def globals_read(code: CodeType) -> frozenset[str]:
    """Name the globals that a function may read, also in the functions that it defines."""
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return frozenset(own).union(*(globals_read(c) for c in code.co_consts if isinstance(c, CodeType)))


@lru_cache(4096)
def lines_of(code: CodeType) -> list[Line]:
    lines: dict[int, Line] = {}
    for each in dis.get_instructions(code):
        number = (each.positions and each.positions.lineno) or code.co_firstlineno
        line = lines.setdefault(number, Line(number, each.offset, set(), set(), 0, []))
        attribute = (
            [(each.opname == "STORE_ATTR", each.argval)] if each.opname.endswith(("_ATTR", "_METHOD")) else []
        )
        for is_write, name in [*_accesses(each), *attribute]:
            (line.writes if is_write else line.reads).add(name)
        if each.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            line.constants.append(each.argval)
        if each.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            lines[number] = line._replace(calls=line.calls + 1)
    return list(lines.values())


def _accesses(instruction: dis.Instruction) -> Iterator[tuple[bool, str]]:
    """Yield whether each access writes, and its variable. One instruction may stand for two."""
    name, value = instruction.opname, instruction.argval
    if isinstance(value, CodeType):  # a comprehension or a lambda
        yield from ((False, each) for each in globals_read(value))
    elif name.startswith(("LOAD", "STORE", "DELETE")) and any(kind in name for kind in _VARIABLES):
        verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
        names = value if isinstance(value, tuple) else (value,)
        yield from ((verb == "STORE", each) for verb, each in zip(verbs, names, strict=False))


def stack() -> list[FrameType]:
    """List the frames of this thread, the outermost first."""
    frames, frame = [], sys._getframe().f_back
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Copy the variables of a function's frame."""
    variables = dict(held := frame.f_locals)
    if sys.version_info < (3, 13):  # where the frame's own copy would keep each value alive
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            held.pop(name, None)
    return variables


def set_variables(frame: FrameType, values: Mapping[str, Any]) -> None:
    frame.f_locals.update(values)
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        variables_of(frame)


def wraps(iterator: Any, is_target: Callable[[Any], bool], depth: int = 8) -> bool:
    """Tell whether an iterator takes its items from a target, however indirectly."""
    if is_target(iterator):
        return True
    if isinstance(iterator, GeneratorType):
        frame, code = iterator.gi_frame, iterator.gi_code
        variables = variables_of(frame) if frame else {}
        # Its arguments, since a generator that makes a loop itself does not pass that loop's items on.
        inner = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    elif type(iterator) is tuple or type(iterator).__module__ in ("builtins", "itertools"):
        inner = gc.get_referents(iterator)[:8] if isinstance(iterator, Iterator | tuple) else []
    else:  # a progress bar
        inner = [vars(iterator).get("iterable")] if hasattr(iterator, "__dict__") else []
    return depth > 0 and any(wraps(each, is_target, depth - 1) for each in inner)


def counters_around(is_target: Callable[[Any], bool]) -> list[Any]:
    """Find each `enumerate`, `islice` and `zip` around a target. A running frame does not show them."""
    objects, kinds = gc.get_objects(), set(map(id, (*_COUNTERS, zip)))  # ids, since a class may have no hash
    # No Python code runs for each object, since a script that holds its data has millions.
    counters = compress(objects, map(kinds.__contains__, map(id, map(type, objects))))
    return [each for each in counters if wraps(each, is_target)]


def counts_of(counter: Any) -> list[int]:
    """Read an `enumerate`'s next number, or the index that an `islice` wants and the one it is at."""
    return [word.value for word in _words(counter)]


def _words(counter: Any) -> list[ctypes.c_ssize_t]:
    places = (id(counter) + object.__basicsize__ + word * _WORD for word in _COUNTERS[type(counter)])
    return list(map(ctypes.c_ssize_t.from_address, places))


def advance(counter: Any, items: int) -> None:
    """Make an `enumerate` or an `islice` count as if it had given that many more items."""
    for word in _words(counter):
        word.value += items


def _check() -> None:
    """Try each trick once. The counters are read before they are written, lest other memory be hit."""
    numbers, first = enumerate("ab", 7001), islice("abcd", 5)
    next(first)
    for counter, expected in ((numbers, [7001]), (first, [1, 1])):
        if counts_of(counter) != expected:
            raise NotImplementedError
        advance(counter, 3)
    carried = temporary = 0
    set_variables(frame := sys._getframe(), {"carried": 1})
    live = live_variables(frame.f_code, frame.f_lasti, False)
    temporary = carried
    if (next(numbers), list(first), temporary, {"carried", "temporary"} & live) != (
        (7004, "a"),
        ["b"],
        1,
        {"carried"},
    ):
        raise NotImplementedError


try:
    _check()
except (NotImplementedError, AttributeError, LookupError) as error:
    raise OnwardError(
        f"Onward cannot restore a loop's variables under {sys.implementation.name} {sys.version.split()[0]}. "
        "Use CPython 3.11 to 3.14."
    ) from error
