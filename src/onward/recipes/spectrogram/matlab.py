"""Finds the signals and the sampling rate among the variables of a MATLAB file."""

import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common import needed
from onward.recipes.common.folders import Entry
from onward.recipes.common.summaries import first_few

_RATE = re.compile("fs|sr|srate|sfreq|fsample|sampl(e|ing)_?(rate|freq(uency)?)", re.IGNORECASE)
_SHORTER = 10  # an array that is so many times shorter than the longest is taken for a note on it

Arrays = dict[str, NDArray[Any]]


def read_matlab(entry: Entry, passed_over: Counter[str]) -> tuple[Arrays, float | None]:
    """Give the longest arrays by name, and the rate if the file tells one. Others count in `passed_over`."""
    arrays = dict(_numbers_in(_variables(entry), ""))
    rates = {
        name: float(array.item())
        for name, array in arrays.items()
        if array.size == 1 and array.dtype.kind != "c" and _RATE.fullmatch(name.rpartition(".")[2])
    }
    if len(set(rates.values())) > 1 or not all(0 < rate < np.inf for rate in rates.values()):
        found = first_few(f"{name} = {rate:g}" for name, rate in rates.items())
        raise OnwardError(f"{entry} has {found} for its sampling rate. Save it with one rate above 0, in Hz.")
    signals = _signals(entry, {name: array for name, array in arrays.items() if array.size > 1})
    passed_over["variable too short to be a signal"] += len(arrays) - len(signals) - len(rates)
    return signals, next(iter(rates.values()), None)


def _variables(entry: Entry) -> dict[str, Any]:
    loadmat = needed("scipy.io", "spectrogram").loadmat
    with entry.open() as file:
        content = io.BytesIO(file.read())
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):  # as for an unreadable variable
            variables = loadmat(content, simplify_cells=True)
    except NotImplementedError:
        raise OnwardError(
            f"{entry} is in MATLAB's format 7.3, which is not read. Save it again with the option '-v7'."
        ) from None
    except Exception as error:  # SciPy raises a dozen kinds for a damaged file
        raise OnwardError(
            f"{entry} is not a whole MATLAB file ({str(error)[:200]}). Copy it again in binary mode, or save "
            "it with the option '-v7'."
        ) from None
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def _numbers_in(value: Any, name: str) -> Iterator[tuple[str, NDArray[Any]]]:
    """Go through structs and cells, naming what they hold as `EEG.data` or `trials.0`."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _numbers_in(inner, f"{name}.{key}" if name else key)
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        for number, inner in enumerate(value if isinstance(value, list) else value.flat):
            yield from _numbers_in(inner, f"{name}.{number}")
    elif (array := np.asarray(value)).dtype.kind in "iufc" and array.size:
        yield name, array


def _signals(entry: Entry, arrays: Arrays) -> Arrays:
    if not arrays:
        raise OnwardError(
            f"{entry} holds no array of numbers. Save the samples as a plain matrix and not as a table, a "
            "timeseries or a sparse one, or remove the file if it is no recording."
        )
    longest, largest = max(max(a.shape) for a in arrays.values()), max(a.size for a in arrays.values())
    signals = {n: a for n, a in arrays.items() if max(a.shape) * _SHORTER > longest or a.size == largest}
    if len({max(a.shape) for a in signals.values()}) > 1 or any(
        a.ndim > 2 or a.dtype.kind == "c" for a in signals.values()
    ):
        found = first_few(
            f"{name} ({' x '.join(map(str, a.shape))}{', complex' * (a.dtype.kind == 'c')})"
            for name, a in signals.items()
        )
        raise OnwardError(
            f"{entry} holds {found}. A recording is vectors or matrices of real numbers, all of one length. "
            "Save the samples alone, and each trial in a file of its own."
        )
    return signals
