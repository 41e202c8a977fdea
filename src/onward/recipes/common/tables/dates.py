"""A column of dates in the usual spellings. An ambiguous one is refused, and no message quotes one."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError

DAY = 86_400  # seconds
_CENTURY = 36_525  # days

_TIME = re.compile(
    r"(?i)[T ,:] ?([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d)(?:[.,]\d{1,9})?)?"
    r"\s?(?:([ap])m)? ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)?$"
)
_FILLER = re.compile(r"(?i)(?:[-/.,\s]|(?<=\d)(?:st|nd|rd|th)\b|(?<=\bsep)t\b)+")
_PLAIN = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d%b%Y")
_DAY_FIRST, _MONTH_FIRST = "%d %m %Y", "%m %d %Y"
_CURE = "Write dates as YYYY-MM-DD, or set task.date_format, without the time: %d/%m/%Y or %m/%d/%y."
_BLANK = {"", "na", "n/a", "nan", "nat", "null", "none"}


def read_dates(
    cells: Sequence[Any], where: Callable[[int], str], setting: str, form: str | None = None
) -> NDArray[np.float64]:
    """Seconds, counted so that `// DAY` is the date's ordinal. NaN for an empty cell.

    `form` is a `strptime` format for the date without its time. Time zones are ignored: a day is as written.
    """
    numbers: dict[str, int] = {}  # of the distinct days, which are far fewer than the rows
    days, seconds = np.empty(len(cells), np.int64), np.empty(len(cells))
    for row, cell in enumerate(cells):
        day, seconds[row] = _day_and_time("" if cell is None else str(cell).strip())
        days[row] = numbers.setdefault(day, len(numbers))

    def place(number: int) -> str:
        return where(int(np.argmax(days == number)))

    readings = np.empty((len(numbers), 2))
    for day, number in numbers.items():
        readings[number] = _readings(day, form)
        if not readings[number].any():
            raise OnwardError(f"{place(number)}: {setting} is not a date that can be read. {_CURE}")
    if form and "%y" in form and _wraps_around(readings[:, 0]):
        raise OnwardError(
            f"{place(int(np.nanargmax(readings[:, 0])))}: {setting} has a year of two digits, which is "
            "read as 1969 to 2068, but the other rows suggest another century. Write years with four digits."
        )
    fits = readings != 0
    day_first, month_first = fits.all(axis=0)
    if not (day_first or month_first):
        one, other = map(int, np.argmin(fits, axis=0))
        raise OnwardError(
            f"{place(one)}: {setting} has the month first, but in {place(other)} the day is first. "
            "Write all dates in one way."
        )
    differs = np.abs(readings[:, 0] - readings[:, 1]) > 0
    if day_first and month_first and differs.any():
        raise OnwardError(
            f"{place(int(np.argmax(differs)))}: {setting} may have the day or the month first, and no other "
            f"row tells. {_CURE}"
        )
    return np.asarray(readings[days, 0 if day_first else 1] * DAY + seconds, np.float64)


def _wraps_around(ordinals: NDArray[np.float64]) -> bool:
    """Whether the dates would lie closer together if the latest ones were a century earlier."""
    known = np.sort(ordinals[~np.isnan(ordinals)])
    return len(known) > 1 and bool(np.diff(known).max() > _CENTURY - (known[-1] - known[0]) > 0)


def _day_and_time(text: str) -> tuple[str, int]:
    if not (found := _TIME.search(text)):
        return text, 0
    hour, minute, second = (int(part or 0) for part in found.groups()[:3])
    if found[4]:
        hour = hour % 12 + 12 * (found[4] in "pP")
    return text[: found.start()], 3600 * hour + 60 * minute + second


def _readings(text: str, form: str | None) -> tuple[float, float]:
    """The ordinal if days come first, and if months do. 0 where it cannot be read so."""
    if text.lower() in _BLANK:
        return np.nan, np.nan
    if form and (ordinal := _ordinal(text, [form])):
        return ordinal, ordinal
    words = _FILLER.sub(" ", re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text)).strip()
    if ordinal := _ordinal(words, _PLAIN):
        return ordinal, ordinal
    return (0, 0) if form else (_ordinal(words, [_DAY_FIRST]), _ordinal(words, [_MONTH_FIRST]))


def _ordinal(text: str, forms: Iterable[str]) -> int:
    for form in forms:
        with suppress(ValueError, re.error):
            return datetime.strptime(text, form).toordinal()
    return 0
