"""Finds the recordings, splits them, and keeps their cleaned channels in the cache."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.cache import NOTES, Arrays, as_lines, from_lines, mapped_arrays
from onward.recipes.common.folders import Entry, Listing, files_of, is_folder, list_files
from onward.recipes.common.settings import held_out
from onward.recipes.common.summaries import first_few, if_any
from onward.recipes.spectrogram.cleaning import WHOLE, Notes, Part, chosen_channels, cleaned, unknown_rate
from onward.recipes.spectrogram.formats import SUFFIXES, TEXT_SUFFIXES, read_samples
from onward.recipes.spectrogram.settings import SpectrogramSettings


class Trace(NamedTuple):
    """One channel of one recording."""

    recording: int
    channel: str
    samples: NDArray[np.float32]


class Split(NamedTuple):
    """Some recordings, and the part of each that belongs to the split."""

    entries: Sequence[Entry]
    part: Part = WHOLE


class Recordings:
    """The cleaned channels of some recordings, mapped from the cache."""

    def __init__(self, split: Split, rate: float, settings: SpectrogramSettings) -> None:
        entries, part = split

        def prepare() -> Iterator[Arrays]:
            for number, entry in enumerate(entries):
                notes = Notes()
                for name, samples in cleaned(entry, part, rate, settings, notes):
                    yield {
                        "samples": samples.astype(np.float32),
                        "traces": as_lines([number, name, len(samples)]),
                    }
                start = [] if part == WHOLE else [notes.start]
                yield {NOTES: as_lines([notes.channels, notes.passed_over, notes.faults, *start])}

        self.entries, self.part, self.digests = entries, part, [entry.digest() for entry in entries]
        how = [
            getattr(settings, name)
            for name in ("rate", "channels", "line_frequency", "reference", "encoding")
        ] + ([] if part == WHOLE else list(part))
        arrays, self.fingerprint = mapped_arrays("spectrogram-1", [self.digests, rate, how, NOTES], prepare)
        self.notes = [
            Notes(names, Counter(counts), *rest) for names, counts, *rest in from_lines(arrays, NOTES)
        ]
        self.traces, start = [], 0
        for number, name, length in from_lines(arrays, "traces"):
            self.traces.append(Trace(number, name, arrays["samples"][start : start + length]))
            start += length


def find_recordings(paths: Sequence[Path], settings: SpectrogramSettings) -> Listing:
    found, passed_over = list_files(paths, SUFFIXES)
    table = Path(settings.events).resolve() if settings.events else None  # it may lie among the recordings
    found = [entry for entry in found if not table or Path(str(entry)).resolve() != table]
    side_files: set[Entry] = set()
    for path in filter(is_folder, paths):
        side_files.update(_side_files([entry for entry in found if entry.root == path], settings))
    names = first_few(entry.name for entry in found if entry in side_files)
    passed_over += if_any(len(side_files), "file", f"beside recordings of another format ({names})")
    return Listing([entry for entry in found if entry not in side_files], passed_over)


def _side_files(entries: list[Entry], settings: SpectrogramSettings) -> list[Entry]:
    """MATLAB files beside other recordings are copies or notes, and so is prose beside MATLAB files."""

    def is_recording(entry: Entry) -> bool:
        try:
            if entry.name.suffix.lower() in TEXT_SUFFIXES:
                read_samples(entry, settings.encoding, Counter())
        except OnwardError:
            return False
        return True

    matlab = [entry for entry in entries if entry.name.suffix.lower() == ".mat"]
    others = [entry for entry in entries if entry.name.suffix.lower() != ".mat"]
    return matlab if not matlab or any(map(is_recording, others)) else others


def own_rate(entries: Sequence[Entry], settings: SpectrogramSettings) -> float:
    rates: dict[float, str] = {}
    for entry in entries:
        for channel in chosen_channels(entry, settings, Notes()):
            if channel.rate is None:
                raise unknown_rate(entry)
            rates.setdefault(channel.rate, f"{channel.name} of {entry} has {channel.rate:g} Hz")
    if len(rates) > 1:
        raise OnwardError(
            f"{' and '.join(list(rates.values())[:2])}. Set task.rate to resample all to one rate, or choose "
            "with task.channels."
        )
    return next(iter(rates))


def split_recordings(entries: list[Entry], settings: SpectrogramSettings) -> dict[str, Split]:
    """The last recordings of each folder test, and those before them validate. Too few are split by time."""
    by_folder = defaultdict(list)
    for entry in entries:
        by_folder[entry.root, entry.name.parent].append(entry)
    sizes = {
        split: getattr(settings, f"{split}_size")
        for split in ("test", "valid")
        if not files_of(settings, split)
    }
    least = 1 + sum(map(bool, sizes.values()))
    if len(entries) < least and sum(sizes.values()) < 1:
        return _split_by_time(entries, sizes)
    groups = [group for group in by_folder.values() if len(group) >= least]
    small = [entry for group in by_folder.values() if len(group) < least for entry in group]
    can_split_small = len(small) >= least or not groups
    groups += [small] * can_split_small
    splits: dict[str, list[Entry]] = defaultdict(list, train=[] if can_split_small else small)
    for group in groups:
        end = len(group)
        for split, size in sizes.items():
            start = end - held_out(size, len(group), f"task.{split}_size")
            splits[split] += group[max(0, start) : end]
            end = start
        if end < 1:
            raise OnwardError(
                f"{len(group)} recordings in {files_of(settings, 'train')[0]} are too few to split. Give "
                "task.valid and task.test, or lower task.valid_size and task.test_size, even to 0."
            )
        splits["train"] += group[:end]
    return {split: Split(chosen) for split, chosen in splits.items() if chosen}


def _split_by_time(entries: list[Entry], shares: dict[str, float]) -> dict[str, Split]:
    """The end of each recording tests, and the stretch before it validates."""
    splits, stop = {}, 1.0
    for split, share in shares.items():
        if share:
            splits[split] = Split(entries, Part(stop - share, stop))
            stop -= share
    return splits | {"train": Split(entries, Part(0.0, stop))}
