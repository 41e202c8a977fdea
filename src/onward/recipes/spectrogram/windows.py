"""Where the windows of some recordings lie, what their labels are, and the events that they centre on."""

import copy
import math
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from onward import OnwardError
from onward.recipes.common.folders import Entry
from onward.recipes.common.one_column import number_in
from onward.recipes.common.summaries import first_few, if_any
from onward.recipes.common.tables import read_table
from onward.recipes.common.tables.table import fold, texts_in
from onward.recipes.spectrogram.cleaning import WHOLE
from onward.recipes.spectrogram.formats import Event
from onward.recipes.spectrogram.recordings import Recordings
from onward.recipes.spectrogram.settings import SpectrogramSettings

_COLUMNS = ("recording", "seconds", "label")


class EventTable:
    """The rows of `task.events`, by the name that they give their recording."""

    def __init__(self, path: Path, settings: SpectrogramSettings) -> None:
        table = read_table(
            path, {f"the {name} of task.events": name for name in _COLUMNS}, **settings.table_options
        )
        names, times, labels = texts_in(table, table.columns)
        # One time such as 2,5 shows what the comma means in 2,500.
        has_decimal_commas = any("," in t and not math.isnan(number_in(t)) for t in times)
        self._path = path
        self._by_name: dict[str, list[Event]] = defaultdict(list)
        for row, (name, time, label) in enumerate(zip(names, times, labels, strict=True)):
            if not 0 <= (seconds := number_in(time, has_decimal_commas)) < 1e9:
                raise OnwardError(
                    f"{table.where(row)} has {time[:40]!r} for the seconds from the recording's start. "
                    "Give a number, with no mark for thousands, and with a point for decimals in every row."
                )
            if not (name.strip() and label.strip()):
                raise OnwardError(f"{table.where(row)} lacks its recording or its label. Fill it in.")
            event = Event(seconds, unicodedata.normalize("NFKC", label).strip())
            self._by_name[fold(name).replace("\\", "/")].append(event)

    def events_of(self, entries: Sequence[Entry]) -> list[list[Event]]:
        owners: dict[str, Entry] = {}
        found: list[list[Event]] = []
        for entry in entries:
            names = [name for name in _names_of(entry) if name in self._by_name]
            for name in names:
                if (other := owners.setdefault(name, entry)) is not entry:
                    raise OnwardError(
                        f"{self._path}: {name!r} could be {other} or {entry}. Add the folder's name."
                    )
            found.append(sorted(event for name in names for event in self._by_name[name]))
        return found

    def strays(self, entries: Sequence[Entry]) -> list[str]:
        """Words on the rows that name none of these recordings."""
        names = {name for entry in entries for name in _names_of(entry)}
        strays = {name: len(events) for name, events in self._by_name.items() if name not in names}
        words = f"of {self._path.name} for recordings in no split ({first_few(strays)})"
        return if_any(sum(strays.values()), "row", words)


def _names_of(entry: Entry) -> list[str]:
    """With or without its folders and its suffix."""
    parts = PurePosixPath(fold(str(entry))).parts
    endings = [PurePosixPath(*parts[start:]) for start in range(len(parts))]
    return list(dict.fromkeys(str(name) for ending in endings for name in (ending, ending.with_suffix(""))))


class Windows:
    """Each is read from the mapped samples by itself. Without events, its label is its folder's name."""

    def __init__(
        self,
        recordings: Recordings,
        events: Sequence[Sequence[Event]] | None,
        rate: float,
        window: float,
        stride: float | None,
    ) -> None:
        """`window` and `stride` are in seconds."""
        self.recordings, self.length = recordings, max(1, round(window * rate))
        self.rate, self.events, self.are_events = rate, events, events is not None
        step = max(1, round((stride or window) * rate))
        ids: dict[str, int] = {}
        tables, misfits = [], 0
        for number, (recording, _, samples) in enumerate(recordings.traces):
            if events is None:
                starts = np.arange(0, len(samples) - self.length + 1, step)
                folder = Path(str(recordings.entries[recording])).absolute().parent.name
                labels = np.full(len(starts), ids.setdefault(folder, len(ids)))
                misfits += not len(starts)
            else:
                begins = recordings.notes[recording].start
                centres = np.array(
                    [round((event.seconds - begins) * rate) for event in events[recording]], int
                )
                labels = np.array([ids.setdefault(event.label, len(ids)) for event in events[recording]], int)
                starts = centres - self.length // 2
                fits = (starts >= 0) & (starts + self.length <= len(samples))
                # The others belong to another split.
                is_own = (centres >= 0) & ((centres < len(samples)) | (recordings.part.stop == 1))
                misfits += (~fits & (is_own | (recordings.part == WHOLE))).sum()
                starts, labels = starts[fits], labels[fits]
            tables.append(np.stack([np.full_like(starts, number), starts, labels], axis=1))
        self.table: NDArray[Any] = np.concatenate(tables)
        """Each window's trace, first sample, and place in `labels`."""
        self.labels = list(ids)
        what = "channels are shorter than task.window" if events is None else "events lie too near an end"
        if not len(self.table):
            cause = (
                f"its {what}. Lower task.window"
                if misfits
                else "it has no events. Check task.events or task.annotations"
            )
            if recordings.part != WHOLE:
                raise OnwardError(
                    f"{recordings.entries[0]} is split by time, and {recordings.part} gives no window: "
                    f"{cause}, or change task.valid_size and task.test_size, even to 0."
                )
            raise OnwardError(
                f"{recordings.entries[0]} gives no window, nor do the others of its split: {cause}."
            )
        self.misfits = int(misfits)
        """Channels too short for a window, or with events, windows that do not fit in their channel."""

    def __len__(self) -> int:
        return len(self.table)

    def samples(self, index: int) -> Tensor:
        trace, start, _ = self.table[index]
        return torch.tensor(self.recordings.traces[trace].samples[start : start + self.length])

    def place(self, index: int) -> tuple[Entry, str, float]:
        """The window's recording, its channel, and its start in seconds."""
        trace, start, _ = self.table[index]
        recording, channel, _ = self.recordings.traces[trace]
        return (
            self.recordings.entries[recording],
            channel,
            self.recordings.notes[recording].start + start / self.rate,
        )

    def only(self, chosen: NDArray[Any]) -> Self:
        part = copy.copy(self)
        part.table = self.table[chosen]
        return part

    def classes(self, class_of: Mapping[str, int]) -> NDArray[np.int64]:
        """-1 where the label has none."""
        return np.take([class_of.get(label.casefold(), -1) for label in self.labels], self.table[:, 2])

    @property
    def present_labels(self) -> list[str]:
        return [self.labels[number] for number in np.unique(self.table[:, 2])]
