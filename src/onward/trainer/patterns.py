"""Picks tensors by their names, as in `encoder.*` or `*.bias`."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from onward.errors import OnwardError, suggestion


def matches(name: str, pattern: str) -> bool:
    """Match one name. `*` also crosses dots, and a module's name stands for all that it holds."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def matching(setting: str, patterns: Iterable[str], names: Collection[str]) -> set[str]:
    """Return the names that any of the patterns match, and refuse a pattern that matches none."""
    found: set[str] = set()
    for pattern in patterns:
        if not (hits := {name for name in names if matches(name, pattern)}):
            modules = dict.fromkeys(f"{name.partition('.')[0]}.*" if "." in name else name for name in names)
            raise OnwardError(
                f"{setting} has {pattern!r}, which matches no tensor. {suggestion(pattern, modules)}"
            )
        found |= hits
    return found
