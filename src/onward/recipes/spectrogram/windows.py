"""Where the windows of some recordings lie, and what their labels are."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from onward import OnwardError
from onward.recipes.common.folders import Entry
from onward.recipes.spectrogram.formats import Event
from onward.recipes.spectrogram.recordings import Recordings
from onward.recipes.spectrogram.settings import SpectrogramSettings


class Windows:
    """Each is read from the mapped samples by itself. Without events, its label is its folder's name."""

    def __init__(
        self,
        recordings: Recordings,
        events: Sequence[Sequence[Event]] | None,
        rate: float,
        settings: SpectrogramSettings,
    ) -> None:
        self.recordings, self.length = recordings, max(1, round(settings.window * rate))
        self.rate, self.events, self.are_events = rate, events, events is not None
        stride = max(1, round((settings.stride or settings.window) * rate))
        ids: dict[str, int] = {}
        tables, misfits = [], 0
        for number, (recording, _, samples) in enumerate(recordings.traces):
            if events is None:
                starts = np.arange(0, len(samples) - self.length + 1, stride)
                folder = Path(str(recordings.entries[recording])).absolute().parent.name
                labels = np.full(len(starts), ids.setdefault(folder, len(ids)))
                misfits += not len(starts)
            else:
                starts = np.array(
                    [round(event.seconds * rate) - self.length // 2 for event in events[recording]], int
                )
                labels = np.array([ids.setdefault(event.label, len(ids)) for event in events[recording]], int)
                fits = (starts >= 0) & (starts + self.length <= len(samples))
                starts, labels, misfits = starts[fits], labels[fits], misfits + (~fits).sum()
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
        return self.recordings.entries[recording], channel, start / self.rate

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
