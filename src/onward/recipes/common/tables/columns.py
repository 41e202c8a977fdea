"""Matches the columns that the settings ask for with the names that a file has."""

import unicodedata
from collections.abc import Mapping, Sequence

from onward import OnwardError
from onward.recipes.common.tables.files import QuotingError
from onward.toolkit import suggestion

Wanted = Mapping[str, str | int]
"""The name of each setting, and the column's name or number that it holds."""


def fold(name: str) -> str:
    """A name without the letter case, padding and Unicode form that do not tell columns apart."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def count_named(wanted: Wanted, cells: Sequence[str]) -> int:
    """How many of the columns wanted by name are among the cells."""
    present = {fold(cell) for cell in cells}
    return sum(fold(column) in present for column in wanted.values() if isinstance(column, str))


def locate(wanted: Wanted, names: Sequence[str], where: str, hint: str = "") -> list[int]:
    """The position of each wanted column. The hint ends the message if one is not there."""
    return [
        _by_name(setting, column, names, where, hint)
        if isinstance(column, str)
        else _by_number(setting, column, len(names), where, hint)
        for setting, column in wanted.items()
    ]


def _by_number(setting: str, number: int, width: int, where: str, hint: str) -> int:
    if not 0 <= number < width:
        raise OnwardError(
            f"{where} has no column {number} ({setting}). "
            f"Columns are counted from 0, and the last is {width - 1}.{hint}"
        )
    return number


def _by_name(setting: str, name: str, names: Sequence[str], where: str, hint: str) -> int:
    found = [i for i, other in enumerate(names) if other == name]
    found = found or [i for i, other in enumerate(names) if fold(other) == fold(name)]
    if len(found) == 1:
        return found[0]
    if found:
        raise OnwardError(
            f"{where} has {len(found)} columns called {name!r}. Rename one, "
            f"or choose by number: {setting}={found[0]} or {setting}={found[1]}."
        )
    # A file with no header shows whole texts here.
    short = [other.strip()[:40] for other in names[:1000] if other.strip()]
    advice = suggestion(name, short)
    if advice.endswith("?"):
        advice += f" The columns are: {', '.join(short[:30])}{', ...' if len(short) > 30 else '.'}"
    fault = f"{where} has no column {name!r} ({setting})."
    raise QuotingError(f"{fault} {advice}{hint}", f"{fault} Give a name from the file's header.{hint}")
