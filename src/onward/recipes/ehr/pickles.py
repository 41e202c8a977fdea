"""Med-BERT's pickled records. Each instruction of a pickle is checked before any is carried out."""

import io
import pickle
import pickletools
import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from onward import OnwardError
from onward.recipes.common.files import format_of, open_bounded, require_file
from onward.recipes.common.summaries import counted, if_any
from onward.recipes.common.tables.table import Places
from onward.recipes.ehr.columns import text_of
from onward.recipes.ehr.histories import Histories, Source

_REMEMBERING = {"PUT", "BINPUT", "LONG_BINPUT"}
_MAKING_NOTHING = _REMEMBERING | {"PROTO", "FRAME", "MARK", "MEMOIZE", "APPEND", "APPENDS"}
_FOR_LISTS = _MAKING_NOTHING | {
    *("STOP", "GET", "BINGET", "LONG_BINGET", "EMPTY_LIST", "LIST"),
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT", "NEWTRUE", "NEWFALSE"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE"),
}
_FOR_A_DICT = _FOR_LISTS | {"EMPTY_DICT", "DICT", "SETITEM", "SETITEMS"}
_HALF_A_CHARACTER = re.compile("[\\ud800-\\udfff]")
_SHAPES = "[patient, stays, gaps, codes, visits] or, in every record, [patient, label 0 or 1, codes, visits]"


def is_pickle(path: Path) -> bool:
    require_file(path)
    with open_bounded(path) as file:
        is_marked = file.read(1) == pickle.PROTO  # from protocol 2 on
    return format_of(path) is None and (is_marked or ".bencs." in path.name or ".pkl" in path.suffixes)


def has_labels(path: Path) -> bool:
    """By the first record's second field, without loading the file. False for one that cannot be read."""
    with suppress(OnwardError, ValueError):
        if path.is_file() and is_pickle(path):
            with open_bounded(path) as file:
                start = file.read(2**16)
            made = (each for each, *_ in pickletools.genops(start) if each.name not in _MAKING_NOTHING)
            *_, field = islice(made, 4)  # after the list of records, the record and the patient
            return field.name not in ("EMPTY_LIST", "LIST")
    return False


def read_records(path: Path, types: Path | None) -> Histories:
    content = _content(path)
    patients: dict[str, int] = {}  # each with its record's number
    lengths, codes, visits, answers = array("q"), array("q"), array("q"), array("d")
    names, places = _read_types(types or path.with_name(path.name.partition(".bencs.")[0] + ".types"))
    width = budget = 0
    for number, record in enumerate(_records(path, content), 1):
        where = f"{path.name}, record {number}"
        width = width or (len(record) if type(record) is list else 0)
        if not _is_well_formed(record, width):
            raise OnwardError(f"{where} should be {_SHAPES}, with a visit number for each code. Mend it.")
        # A pickle can name one long list any number of times.
        if (budget := budget + sum(len(part) for part in record if type(part) is list)) > 10 * len(content):
            raise OnwardError(f"{where} shares its lists with many others. Give each record its own.")
        if not all(code in places for code in record[-2]):
            raise OnwardError(f"{where} has a code that the vocabulary lacks. Set task.types to its own.")
        if (patient := text_of(record[0])) in patients:
            raise OnwardError(f"{where} repeats a patient. Keep one record for each.")
        if record[-1]:
            patients[patient] = number
            lengths.append(len(record[-1]))
            codes.extend(places[code] for code in record[-2])
            visits.extend(record[-1])
            answers.append(record[1] if width == 4 else max(record[1], default=0))
    if not patients:
        raise OnwardError(f"{path} holds no record with a code. Check that it is the right file.")
    known = np.array(answers)
    stays, labels = (None, known.astype(np.int64)) if width == 4 else (known, None)
    origins = Places(path, array("q", patients.values()), "record")
    source = Source(counted(number, "record"), "", if_any(number - len(patients), "record", "with no code"))
    return Histories(
        list(patients),
        origins,
        np.array(lengths),
        names,
        np.array(codes),
        np.array(visits),
        stays,
        labels,
        source=source,
    )


def _is_well_formed(record: Any, width: int) -> bool:
    if type(record) is not list or len(record) != width or width not in (4, 5):
        return False
    patient, answer, *_, codes, visits = record
    return (
        (type(patient) in (str, int) or (type(patient) is float and abs(patient) < 2**53))
        and (answer in (0, 1) if width == 4 else _are_numbers(answer, int, float))
        and _are_numbers(codes, int)
        and _are_numbers(visits, int)
        and len(codes) == len(visits)
        and visits == sorted(visits)
    )


def _are_numbers(values: Any, *kinds: type) -> bool:
    return type(values) is list and all(type(value) in kinds and abs(value) < 2**62 for value in values)


def _read_types(path: Path) -> tuple[list[str], dict[int, int]]:
    """The codes, and each one's place among them by its number in the records."""
    if not path.is_file():
        raise OnwardError(f"Pickled records need their vocabulary, and {path} is no file. Set task.types.")
    types = next(_pickles(path, _content(path), _FOR_A_DICT), None)
    if (
        type(types) is not dict
        or not all(type(code) is str and type(number) is int for code, number in types.items())
        or len(set(types.values())) < len(types)
    ):
        raise OnwardError(f"{path} should be a dict from each code's text to its own number. Set task.types.")
    if any(_HALF_A_CHARACTER.search(code) for code in types):
        raise OnwardError(f"{path} has a code with half of a character. Mend it.")
    return list(types), {number: place for place, number in enumerate(types.values())}


def _content(path: Path) -> bytes:
    with open_bounded(path) as file:
        return file.read()


def _records(path: Path, content: bytes) -> Iterator[Any]:
    for records in _pickles(path, content, _FOR_LISTS):
        yield from records if type(records) is list else [records]


def _pickles(path: Path, content: bytes, allowed: set[str]) -> Iterator[Any]:
    file = io.BytesIO(content)
    while (start := file.tell()) < len(content):
        try:
            for count, (instruction, argument, position) in enumerate(pickletools.genops(file)):
                if instruction.name not in allowed:
                    raise OnwardError(
                        f"{path.name}, byte {position} holds something other than plain lists, numbers and "
                        "strings, so the file was not loaded. Convert NumPy values with tolist() and pickle "
                        "them again, or write a table."
                    )
                if instruction.name in _REMEMBERING and int(argument or 0) > count:
                    raise ValueError  # the unpickler would reserve that many slots
                if type(argument) is int and abs(argument) >= 2**64:
                    # Such keys can all have one hash, and a dict of them takes quadratic time.
                    raise OnwardError(
                        f"{path.name}, byte {position} holds a number of over 64 bits. Make it text."
                    )
            yield pickle.loads(content[start : file.tell()], encoding="utf-8")
        except (
            pickle.UnpicklingError,
            ValueError,
            TypeError,
            AttributeError,
            LookupError,
            OverflowError,
            EOFError,
        ):
            raise OnwardError(
                f"{path.name} is damaged or cut short in the pickle at byte {start}. Copy or write it again."
            ) from None
