"""Parses the sweeps of `--multirun`, which Hydra writes as `a,b`, `choice(a,b)` or `range(0,5)`."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal

from onward.errors import OnwardError

MAX_POINTS = 1000
_NUMBER = re.compile(r"-?([0-9]{1,18}(\.[0-9]{0,18})?|\.[0-9]{1,18})([eE][-+]?[0-9]{1,2})?")
# A quote opens only where a value begins, so that an apostrophe in a word is none.
_TOKEN = re.compile(r"""(?<![^\s,:\[{(])(?:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*')|\\,|.""", re.DOTALL)


class Sweep:
    """The overrides of a command, of which some have several values."""

    def __init__(self, overrides: Sequence[str]) -> None:
        self.keys: list[str] = []
        """Those that are swept."""
        self._choices: list[list[str]] = []
        last = {override.partition("=")[0]: override for override in overrides}
        for key, override in last.items():
            values, is_swept = _values(override)
            self.keys += [key] * is_swept
            self._choices.append([f"{key}={value}" for value in values] if "=" in override else [override])
        if (size := math.prod(map(len, self._choices))) > MAX_POINTS:
            raise _too_large(f"The grid of {', '.join(self.keys)}", size)

    def points(self) -> Iterator[Sequence[str]]:
        """Yield each point's overrides. The last key changes fastest."""
        return itertools.product(*self._choices)


@contextmanager
def hinting_at_multirun(overrides: Sequence[str]) -> Iterator[None]:
    """Add a hint to an error about a value that looks like a sweep. Where text is wanted, it is no error."""
    try:
        yield
    except OnwardError as error:
        for override in overrides:
            text = override.partition("=")[2]
            if (_call(text) or len(_split(text)) > 1) and text in str(error):
                error.args = (f"{error}\nTo train once with each value of {override}, add --multirun.",)
                break
        raise


def _values(override: str) -> tuple[list[str], bool]:
    """Return the values, and whether they were written as a sweep."""
    text = override.partition("=")[2]
    function, inside = _call(text) or (None, text)
    values = _split(inside)
    if not (function or len(values) > 1):
        return [text if text.startswith(tuple("[{'\"")) else text.replace("\\,", ",")], False
    if "" in values:
        raise OnwardError(
            f"{override} has an empty value. Put no space after a comma; null clears a setting."
        )
    return _range(override, values) if function == "range" else values, True


def _call(text: str) -> tuple[str, str] | None:
    match = re.fullmatch(r"(choice|range)\((.*)\)", text)
    return (match[1], match[2]) if match else None


def _split(text: str) -> list[str]:
    """Split at the commas that are neither escaped nor inside brackets or quotes."""
    values: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(text):
        depth = max(0, depth + (token in ("[", "{", "(")) - (token in ("]", "}", ")")))
        if token == "," and not depth:
            values.append([])
        else:
            values[-1].append("," if token == "\\," else token)
    return ["".join(value).strip() for value in values]


def _range(override: str, arguments: list[str]) -> list[str]:
    if len(arguments) > 3 or not all(map(_NUMBER.fullmatch, arguments)):
        raise OnwardError(f"{override} is no range. Write range(STOP) or range(START,STOP,STEP), in numbers.")
    numbers = list(map(Decimal, arguments))  # in which three steps of 0.1 make 0.3
    start, stop, step = (
        [Decimal(0), *numbers, Decimal(1)] if len(numbers) == 1 else [*numbers, Decimal(1)][:3]
    )
    if (size := math.ceil((stop - start) / step) if step else 0) < 1:
        raise OnwardError(f"{override} has no values. STEP must lead from START to STOP, which is left out.")
    if size > MAX_POINTS:
        raise _too_large(override, size)
    return [f"{(start + number * step).normalize():f}" for number in range(size)]


def _too_large(what: str, size: int) -> OnwardError:
    return OnwardError(f"{what} has {size:,} points, and a grid may have {MAX_POINTS:,}. Give fewer values.")
