"""The channels and annotations of an EDF, MATLAB, NumPy or text file. Samples are read when asked for."""

import io
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common import needed
from onward.recipes.common.arrays import BAD_NPY, not_an_array
from onward.recipes.common.folders import Entry
from onward.recipes.common.one_column import cell_in, is_heading, number_in
from onward.recipes.spectrogram.edf_damage import damage_in
from onward.recipes.spectrogram.matlab import read_matlab

TEXT_SUFFIXES = (".txt", ".csv")
SUFFIXES = (".edf", ".mat", ".npy", *TEXT_SUFFIXES)
Samples = NDArray[np.float64]

_IN_MICROVOLTS = {"v": 1e6, "mv": 1e3, "nv": 1e-3}
_VOLTS = re.compile("[^a-z]*[mun]?v(olts?)?|m(icro|illi)volts?")  # µ comes in many encodings
_RECORD_COUNT = slice(236, 244)  # in an EDF's header

_LONGEST_LINE = 1000  # characters
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Channel(NamedTuple):
    """One channel of a recording, whose samples are read on demand."""

    name: str
    rate: float | None
    """None where the file does not tell."""
    read: Callable[[], Samples]
    unit: str = ""


class Event(NamedTuple):
    """A labelled moment of a recording."""

    seconds: float
    label: str


def is_voltage(unit: str) -> bool:
    return bool(_VOLTS.fullmatch(unit.lower()))


def channels_of(entry: Entry, encoding: str, passed_over: Counter[str]) -> list[Channel]:
    """Once a text file's samples are read, its headings are counted in `passed_over`."""
    match entry.name.suffix.lower():
        case ".edf":
            with _edf(entry) as edf:
                return [
                    Channel(
                        signal.label.strip(". "),
                        signal.sampling_frequency,
                        partial(_edf_samples, entry, edf, signal),
                        signal.physical_dimension.strip(),
                    )
                    for signal in edf.signals
                ]
        case ".mat":
            arrays, rate = read_matlab(entry, passed_over)
            return [
                Channel(name if array.ndim == 1 else f"{name}.{n}", rate, partial(np.array, row, np.float64))
                for name, array in arrays.items()
                for n, row in enumerate(_along_time(array))
            ]
        case ".npy":
            return [
                Channel(str(n), None, partial(np.array, row, np.float64))
                for n, row in enumerate(_rows(entry))
            ]
    return [Channel("0", None, partial(read_samples, entry, encoding, passed_over))]


def damage_of(entry: Entry, passed_over: Counter[str]) -> list[str]:
    """What is wrong with a file that can be read, in words that follow its name."""
    if entry.name.suffix.lower() != ".edf":
        return []
    with entry.open() as file, _damage_explained(entry):
        damage = damage_in(file, passed_over)
    return [f"{damage}. Copy it again in binary mode, or export it anew as EDF."] if damage else []


def annotations_of(entry: Entry) -> list[Event]:
    if entry.name.suffix.lower() != ".edf":
        return []
    with _edf(entry) as edf:
        return [Event(note.onset, note.text.strip()) for note in edf.annotations if note.text.strip()]


@contextmanager
def _edf(entry: Entry) -> Iterator[Any]:
    edfio = needed("edfio", "spectrogram")
    with entry.open() as file, _damage_explained(entry):
        # A recorder writes -1 until it closes the file, so the last record may be incomplete too.
        is_unclosed = file.read(_RECORD_COUNT.stop)[_RECORD_COUNT].strip() == b"-1"
        file.seek(0)
        source = file.read() if entry.packed else str(entry)
        with warnings.catch_warnings(action="ignore" if is_unclosed else "error", category=UserWarning):
            edf = edfio.read_edf(source, lazy_load_data=not entry.packed, header_encoding="latin-1")
        if not edf.num_data_records:
            raise OnwardError(f"{entry} has a header and no samples. Export it again, or remove it.")
        if edf.reserved.startswith("EDF+D") and not edf.is_continuous:
            raise OnwardError(f"{entry} has gaps in time. Save each unbroken stretch as a file of its own.")
        yield edf


@contextmanager
def _damage_explained(entry: Entry) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):  # edfio only warns of a cut file
            yield
    except (ValueError, IndexError, ArithmeticError, UserWarning, NameError) as error:
        raise OnwardError(
            f"{entry} is not a whole EDF file ({str(error)[:200]}). Export it again, or "
            "leave a channel that is at fault out of task.channels."
        ) from None


def _edf_samples(entry: Entry, edf: Any, signal: Any) -> Samples:
    with _damage_explained(entry):
        samples: Samples = signal.get_data_slice(0, edf.duration)  # `data` would stay in memory
    return samples * _IN_MICROVOLTS.get(signal.physical_dimension.strip().lower(), 1)


def _rows(entry: Entry) -> NDArray[Any]:
    with entry.open() as file:
        try:
            array = np.load(io.BytesIO(file.read())) if entry.packed else np.load(str(entry), mmap_mode="r")
        except BAD_NPY as error:
            raise not_an_array(entry, error) from None
    if (
        not isinstance(array, np.ndarray)
        or array.ndim not in (1, 2)
        or array.dtype.kind not in "iuf"
        or not array.size
    ):
        raise OnwardError(f"{entry} should hold real numbers, of shape [samples] or [channels, samples].")
    return _along_time(array)


def _along_time(array: NDArray[Any]) -> NDArray[Any]:
    """The longer of two axes is time."""
    rows = np.atleast_2d(array)
    return rows.T if rows.shape[0] > rows.shape[1] else rows


def read_samples(entry: Entry, encoding: str, passed_over: Counter[str]) -> NDArray[np.float64]:
    with entry.open() as file:
        try:
            # Bytes that do not decode are kept, so that the refusal can name their line.
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        except LookupError:
            raise OnwardError(
                f"task.encoding is {encoding!r}, which is not a text encoding. Use a name such as utf-8."
            ) from None
        samples = np.fromiter(_numbers(entry, _lines(entry, text), passed_over), np.float64)
    if not len(samples):
        raise OnwardError(f"{entry} holds no numbers. If it is not a recording, move it out of the folder.")
    return samples


def _lines(entry: Entry, text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    number = 1
    try:
        for line in iter(partial(text.readline, _LONGEST_LINE + 1), ""):
            if len(line) > _LONGEST_LINE and not line.endswith("\n"):
                raise OnwardError(
                    f"{entry}, line {number} is longer than the limit of {_LONGEST_LINE:,} characters. "
                    "Put each sample on a line of its own."
                )
            if _NOT_TEXT.search(line):
                raise UnicodeError
            yield number, line.strip("\ufeff \t\n")
            number += 1
    except UnicodeError:
        raise OnwardError(
            f"{entry}, line {number} is not {text.encoding} text. Save the file as UTF-8, or name its "
            "encoding with task.encoding (such as cp1252 or utf-16)."
        ) from None


def _numbers(entry: Entry, lines: Iterable[tuple[int, str]], passed_over: Counter[str]) -> Iterator[float]:
    """An empty cell above a sample is a missing one. Above a header, or at the end, it is only a gap."""
    has_begun, gap = False, 0
    for number, line in lines:
        try:
            value = float(line)  # far quicker, and nearly always enough
        except ValueError:
            if (cell := cell_in(line)) == "":
                gap = gap or (number if line else 0)
                continue
            if not has_begun and is_heading(line):
                gap = 0
                passed_over["line of title or header"] += 1
                continue
            value = number_in(cell or "")
        if gap or not math.isfinite(value):
            raise OnwardError(
                f"{entry}, line {gap or number} is {'' if gap else line[:40]!r}. Give one finite number on "
                "each line, with a point for decimals. Save several channels as .npy or EDF."
            )
        has_begun = True
        yield value
