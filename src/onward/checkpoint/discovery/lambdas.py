"""Names a lambda by its code, so that a restart can make it again from the script's own."""

import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

import xxhash

from onward.checkpoint.users_code import is_users_module


def name_of(function: Any) -> str | None:
    """Give None for anything but a lambda of the user's that holds no values."""
    if not isinstance(function, FunctionType) or not is_users_module(function.__module__):
        return None
    is_bare = _is_bare(function.__code__) and not (function.__defaults__ or function.__kwdefaults__)
    return f"{function.__module__}:{_digest(function.__code__)}" if is_bare else None


def find(name: str, codes: Iterable[CodeType]) -> FunctionType | None:
    """Make the lambda of that name, if one of the codes defines it. It is not called."""
    module, _, digest = name.partition(":")
    code = next((each for each in _nested(codes) if _is_bare(each) and _digest(each) == digest), None)
    return FunctionType(code, vars(sys.modules[module])) if code and is_users_module(module) else None


def _is_bare(code: CodeType) -> bool:
    return code.co_name == "<lambda>" and not code.co_freevars


def _nested(constants: Iterable[Any]) -> Iterator[CodeType]:
    for code in (each for each in constants if isinstance(each, CodeType)):
        yield code
        yield from _nested(code.co_consts)


def _digest(code: CodeType) -> str:
    """Leave out its place in the file, which a comment moves."""
    constants = [_digest(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return xxhash.xxh3_64_hexdigest(ascii((code.co_code, code.co_names, constants)).encode())
