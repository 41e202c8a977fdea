"""Finds the recordings, splits them, and keeps their cleaned channels in the cache."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.cache import NOTES, Arrays, as_lines, from_lines, mapped_arrays
from onward.recipes.common.folders import Entry, Listing, files_of, list_files
from onward.recipes.common.settings import held_out
from onward.recipes.spectrogram.cleaning import Notes, chosen_channels, cleaned, unknown_rate
from onward.recipes.spectrogram.formats import SUFFIXES
from onward.recipes.spectrogram.settings import SpectrogramSettings


class Trace(NamedTuple):
    """One channel of one recording."""

    recording: int
    channel: str
    samples: NDArray[np.float32]


class Recordings:
    """The cleaned channels of some recordings, mapped from the cache."""

    def __init__(self, entries: Sequence[Entry], rate: float, settings: SpectrogramSettings) -> None:
        def prepare() -> Iterator[Arrays]:
            for number, entry in enumerate(entries):
                notes = Notes()
                for name, samples in cleaned(entry, rate, settings, notes):
                    yield {
                        "samples": samples.astype(np.float32),
                        "traces": as_lines([number, name, len(samples)]),
                    }
                yield {NOTES: as_lines([notes.channels, notes.passed_over, notes.faults])}

        self.entries, self.digests = entries, [entry.digest() for entry in entries]
        how = [
            getattr(settings, name)
            for name in ("rate", "channels", "line_frequency", "reference", "encoding")
        ]
        arrays, self.fingerprint = mapped_arrays("spectrogram-1", [self.digests, rate, how, NOTES], prepare)
        self.notes = [
            Notes(names, Counter(counts), faults) for names, counts, faults in from_lines(arrays, NOTES)
        ]
        self.traces, start = [], 0
        for number, name, length in from_lines(arrays, "traces"):
            self.traces.append(Trace(number, name, arrays["samples"][start : start + length]))
            start += length


def find_recordings(paths: Sequence[Path], settings: SpectrogramSettings) -> Listing:
    found, passed_over = list_files(paths, SUFFIXES)
    table = Path(settings.events).resolve() if settings.events else None  # it may lie among the recordings
    return Listing([e for e in found if not table or Path(str(e)).resolve() != table], passed_over)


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


def split_recordings(entries: list[Entry], settings: SpectrogramSettings) -> dict[str, list[Entry]]:
    """The last recordings of each folder test, and those before them validate. None is divided."""
    by_folder = defaultdict(list)
    for entry in entries:
        by_folder[entry.root, entry.name.parent].append(entry)
    sizes = {
        split: getattr(settings, f"{split}_size")
        for split in ("test", "valid")
        if not files_of(settings, split)
    }
    least = 1 + sum(map(bool, sizes.values()))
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
                f"{len(group)} recordings in {files_of(settings, 'train')[0]} are too few to split, and one "
                "is never divided. Give task.valid and task.test, or lower task.valid_size and "
                "task.test_size, even to 0."
            )
        splits["train"] += group[:end]
    return {split: chosen for split, chosen in splits.items() if chosen}
