"""Tells what a split's recordings and windows are, and what makes them unfit."""

from collections import Counter
from collections.abc import Iterator, Sequence

from onward.recipes.common.summaries import counted, first_few, if_any
from onward.recipes.spectrogram.cleaning import WHOLE, matches
from onward.recipes.spectrogram.windows import Windows
from onward.toolkit import suggestion


def headline(windows: Windows) -> str:
    recordings, rate = windows.recordings, windows.rate
    files, seconds = counted(len(recordings.entries), "recording"), sum(_durations(windows))
    by_time = f", split by time: {recordings.part}" * (recordings.part != WHOLE)
    return (
        f"{counted(len(windows), 'window')} of {windows.length / rate:.4g} s at {rate:g} Hz, from "
        f"{files} of {seconds:,.0f} s in all{by_time}"
    )


def channel_names(windows: Windows) -> str:
    names = dict.fromkeys(trace.channel for trace in windows.recordings.traces)
    return f"{len(names):,} ({first_few(names)})"


def passed_over(windows: Windows) -> Iterator[str]:
    for what, count in sum((notes.passed_over for notes in windows.recordings.notes), Counter[str]()).items():
        noun, _, words = what.partition(" ")
        yield from if_any(count, noun, words)
    if windows.events is None:
        yield from if_any(windows.misfits, "channel", "shorter than task.window")
    else:
        yield from if_any(windows.misfits, "window", "reaching beyond an end of the recording")
        yield from if_any(sum(not events for events in windows.events), "recording", "with no event")


def faults(windows: Windows) -> Iterator[str]:
    recordings = windows.recordings
    for entry, notes in zip(recordings.entries, recordings.notes, strict=True):
        yield from (f"{entry} {fault}" for fault in notes.faults)
    if windows.events is None:
        return
    ends = [seconds / (recordings.part.stop - recordings.part.start) for seconds in _durations(windows)]
    late = [
        (entry, event.seconds, end)
        for entry, events, end in zip(recordings.entries, windows.events, ends, strict=True)
        for event in events
        if event.seconds > end
    ]
    if len(late) > (total := sum(map(len, windows.events))) / 2:  # a log may well outlast its recording
        entry, seconds, end = late[0]
        yield (
            f"{len(late):,} of {total:,} events lie after their recording's end: {entry} lasts {end:g} s, "
            f"and has one at {seconds:g} s. Give the times in seconds, and check task.rate."
        )


def unmatched_patterns(windows: Windows, patterns: Sequence[str]) -> Iterator[str]:
    """A channel to leave out may be in another split alone."""
    names = dict.fromkeys(name for notes in windows.recordings.notes for name in notes.channels)
    for pattern in patterns:
        if not pattern.startswith("-") and not any(matches(name, pattern) for name in names):
            hint = suggestion(pattern, names)
            yield f"task.channels lists {pattern!r}, which no training recording has. {hint}"


def _durations(windows: Windows) -> list[float]:
    lengths = {trace.recording: len(trace.samples) for trace in windows.recordings.traces}
    return [length / windows.rate for length in lengths.values()]
