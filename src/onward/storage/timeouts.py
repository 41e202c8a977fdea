"""Waiting times that an environment variable may replace."""

import os
from contextlib import suppress

from onward.errors import OnwardError


def seconds_from(variable: str, default: float) -> float:
    text = os.environ.get(variable, default)
    with suppress(ValueError):
        if 0 < float(text) <= 3600:
            return float(text)
    raise OnwardError(f"{variable} is {text!r}. Set it to a number above 0 and up to 3600.")
