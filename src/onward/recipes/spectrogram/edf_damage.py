"""Finds an EDF whose bytes have moved while its length stayed right. The format has no checksum."""

import os
import re
from collections import Counter
from typing import IO, NamedTuple

import numpy as np

_TIME_STAMP = re.compile(rb"([+-][0-9]+(?:\.[0-9]*)?)[\x14\x15]")
_PROBE = 2**16  # bytes, from each end of the samples
_FEWEST_LINE_FEEDS = 8
_ROUGHER = 8


class _Layout(NamedTuple):
    """Where an EDF's header says that its records and their annotations lie."""

    start: int
    records: int
    record_size: int
    record_seconds: float
    annotations: slice | None
    """The bytes of a record that hold its time stamp."""


def damage_in(file: IO[bytes], passed_over: Counter[str]) -> str | None:
    """What is wrong with a file that edfio has accepted, in words that follow its name."""
    if file.read(1) == b"\xff":
        return "is a BDF file, whose samples have 24 bits and not 16"
    layout = _layout(file)
    size = layout.records * layout.record_size
    passed_over["record left incomplete by the recorder"] += file.seek(0, os.SEEK_END) > layout.start + size
    first, last = (_read(file, layout.start + at, min(size, _PROBE)) for at in (0, max(0, size - _PROBE)))
    if _has_converted_line_ends(first):
        return "has a CR before every LF in its samples, as after a transfer in text mode"
    if layout.annotations:
        return _misplaced_time_stamp(file, layout, layout.annotations)
    part = min(size, _PROBE) // 4 * 2
    if _is_smoother(first[:part], first[1:part]) and _is_smoother(last[1 - part :], last[-part:]):
        return "has lost or gained a byte, so that its last samples have their bytes swapped"
    return None


def _layout(file: IO[bytes]) -> _Layout:
    def field(at: int, size: int = 8) -> bytes:
        return _read(file, at, size).strip()

    signals, start = int(field(252, 4)), int(field(184))
    labels = [field(256 + 16 * number, 16) for number in range(signals)]
    sizes = [2 * int(field(256 + 216 * signals + 8 * number)) for number in range(signals)]
    annotations = None
    if b"EDF Annotations" in labels:
        number = labels.index(b"EDF Annotations")
        annotations = slice(sum(sizes[:number]), sum(sizes[: number + 1]))
    seconds = float(field(244))
    return _Layout(start, (file.seek(0, os.SEEK_END) - start) // sum(sizes), sum(sizes), seconds, annotations)


def _read(file: IO[bytes], at: int, size: int) -> bytes:
    file.seek(at)
    return file.read(size)


def _has_converted_line_ends(content: bytes) -> bool:
    """A steady sample of 2573 is CR LF too, but always at an even place."""
    places = [found.start() for found in re.finditer(b"\r\n", content)]
    return content.count(b"\n") == len(places) >= _FEWEST_LINE_FEEDS and any(place % 2 for place in places)


def _misplaced_time_stamp(file: IO[bytes], layout: _Layout, within: slice) -> str | None:
    """In EDF+, each record's annotations begin with its time. Some writers leave them blank."""
    times = np.full(layout.records, np.nan)
    for number in range(layout.records):
        content = _read(file, layout.start + number * layout.record_size, layout.record_size)[within]
        if not (stamp := _TIME_STAMP.match(content)) and content.strip(b"\0 "):
            return f"has no time stamp where record {number + 1:,} should have one, so its bytes have shifted"
        if stamp and content[stamp.end() - 1 :].startswith(b"\x14\x14"):
            times[number] = float(stamp[1])
    # Where no stamp follows from the one before, the writer did not keep time.
    errors = np.abs(np.diff(times) / layout.record_seconds - 1)
    if (errors < 0.5).sum() > (jumps := errors > 0.5).sum() > 0:
        number = int(jumps.argmax())
        return f"jumps in time from {times[number]:g} s to {times[number + 1]:g} s at record {number + 2:,}"
    return None


def _is_smoother(content: bytes, other: bytes) -> bool:
    """Read from an odd place, a signal's low bytes count as high ones, and it looks like loud noise."""
    ours, theirs = (
        np.abs(np.diff(np.frombuffer(each, "<i2", len(each) // 2).astype(np.int64))).sum()
        for each in (content, other)
    )
    return bool(0 < ours * _ROUGHER < theirs)
