"""Looks at the user's own variables, so that a drill can name the one that a restart lost."""

import functools
import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from onward.checkpoint.codec.attributes import is_clock_reading, summary
from onward.checkpoint.codec.objects import generator_state

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    __file__.removesuffix("run/variables.py"),
    "<frozen",
)
_MAX_DEPTH = 3
_MAX_ITEMS = 10_000


class Variable(NamedTuple):
    """Describes one of the user's variables."""

    kind: str  # "generator", "stateful" or "value"
    type: str
    summary: str


def users_variables(tracked: Collection[Any], also: Iterable[Any]) -> dict[str, Variable]:
    """What the user's code on the stack can see, and the attributes of the `tracked` and `also` objects."""
    found: dict[str, Variable] = {}
    seen, skipped = set(), {id(value) for value in tracked}
    queue = deque((name, value, 0) for name, value in _on_the_stack())
    modules = [sub for value in tracked if isinstance(value, nn.Module) for sub in value.modules()]
    skipped |= set(map(id, modules))
    queue += ((type(value).__name__, value, 0) for value in (*also, *modules) if _is_users(value))
    while queue:
        name, value, depth = queue.popleft()
        with suppress(Exception):  # a closed file, a half-built object: looking must not fail the script
            if id(value) not in skipped and (variable := _described(value)):
                found.setdefault(name, variable)
            elif id(value) not in seen and depth < _MAX_DEPTH:
                seen.add(id(value))
                queue += ((f"{name}{path}", member, depth + 1) for path, member in _members(value))
    return found


def _on_the_stack() -> Iterator[tuple[str, Any]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            variables = {**frame.f_globals, **frame.f_locals}
            yield from ((name, value) for name, value in variables.items() if not name.startswith("__"))


def _described(value: Any) -> Variable | None:
    kind, state = "value", value
    if inspect.ismodule(value) or inspect.isclass(value) or is_clock_reading(value):
        return None
    if generator := generator_state(value):
        kind, state = "generator", generator.get()
    elif all(hasattr(type(value), method) for method in ("state_dict", "load_state_dict")):
        kind, state = "stateful", value.state_dict()
    elif isinstance(value, count):
        state = repr(value)
    elif isinstance(value, list | tuple | dict | set) and len(value) > _MAX_ITEMS:
        state = len(value)
    text = summary(state)
    return None if text is None else Variable(kind, type(value).__name__, text)


def _members(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple) and len(value) <= _MAX_ITEMS:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", item) for key, item in items]
    if not _is_users(value) or isinstance(value, Tensor | np.ndarray):
        return []
    inherited = vars(nn.Module()) if isinstance(value, nn.Module) else {}
    return [
        (f".{name}", item) for name, item in getattr(value, "__dict__", {}).items() if name not in inherited
    ]


def _is_users(value: Any) -> bool:
    return _is_users_module(type(value).__module__)


@functools.cache
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return not file.startswith(_LIBRARIES) if file else name not in sys.builtin_module_names
