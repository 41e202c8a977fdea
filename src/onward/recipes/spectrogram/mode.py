"""What pre-training and fine-tuning share: the windows of each split, and the facts that a model keeps."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from onward import OnwardError, Task
from onward.recipes.common.cache import fingerprint, hash_json
from onward.recipes.common.folders import Entry, files_of
from onward.recipes.common.stored import read_facts, write_facts
from onward.recipes.common.stratified import stratified
from onward.recipes.common.summaries import first_few, if_any
from onward.recipes.spectrogram import summary
from onward.recipes.spectrogram.cleaning import WHOLE
from onward.recipes.spectrogram.formats import Event, annotations_of
from onward.recipes.spectrogram.recordings import (
    Recordings,
    Split,
    find_recordings,
    own_rate,
    split_recordings,
)
from onward.recipes.spectrogram.settings import WINDOW, Design, Facts, SpectrogramSettings
from onward.recipes.spectrogram.transforms import Transform
from onward.recipes.spectrogram.windows import EventTable, Windows
from onward.toolkit import say

Batch = Mapping[str, Any]
_WINDOWS_TO_MEASURE = 1000
_HASH_DIGITS = 16
_SPLITS = ("train", "valid", "test")


class Examples:
    """A data set of windows, each turned into a spectrogram as it is read."""

    def __init__(
        self,
        windows: Windows,
        facts: Facts,
        finish: Callable[[int, Tensor], dict[str, Any]],
        is_labelled: bool = True,
    ) -> None:
        """`finish` makes an example of a window's number and its spectrogram."""
        self.windows, self._transform, self._finish = windows, Transform(facts, windows.length), finish
        # Otherwise a folder's name means nothing.
        self._has_labels = windows.are_events or (is_labelled and bool(facts.classes))
        known_by = [
            windows.recordings.fingerprint,
            facts.design.model_dump_json(),
            *facts.classes,
            *(windows.labels if facts.classes else ()),
            facts.inherited,
        ]
        self.fingerprint = fingerprint({"known_by": np.array(known_by), "windows": windows.table})

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._finish(index, self._transform(self.windows.samples(index)))

    def describe(self, index: int) -> str:
        windows = self.windows
        entry, channel, start = windows.place(index)
        # From where the folders part, since two of them may hold files of one name.
        above = os.path.commonpath({each.root.absolute().parent for each in windows.recordings.entries})
        end, label = start + windows.length / windows.rate, windows.labels[windows.table[index, 2]]
        place = f"{os.path.relpath(str(entry), above)}, channel {channel}, {start:.3f} to {end:.3f} s"
        return f"{place}: {label}" if self._has_labels else place


class Mode(Task):
    """Provide what both modes share: the windows of each split, and the facts that a model keeps."""

    def __init__(self, settings: SpectrogramSettings) -> None:
        self._settings = settings
        self._reopened: Facts | None = None
        self._other_files: dict[str, list[str]] = {}
        self._read: dict[str, Recordings] = {}

    def inputs(self, path: Path) -> Examples:
        entries = self._find("input", [path])
        windows = self._cut(Recordings(Split(entries), self._rate, self._settings), self._settings.at_events)

        def placed(index: int, spectrogram: Tensor) -> dict[str, Any]:
            entry, channel, _ = windows.place(index)
            # In samples, since seconds would be collated as float64, which Apple's MPS lacks.
            place = {"recording": str(entry.name), "channel": channel, "start": windows.table[index, 1]}
            return {"spectrogram": spectrogram, "place": place}

        examples = Examples(windows, self._facts, placed, is_labelled=False)
        self._add_to_overview("input", examples)
        return examples

    def export(self, folder: Path) -> None:
        write_facts(folder, "spectrogram", self._facts)

    def reopen(self, folder: Path) -> None:
        self._facts = self._reopened = read_facts(folder, "spectrogram", Facts)

    def _places(self, batch: Batch) -> dict[str, Any]:
        """Columns for `predict`."""
        return {**batch["place"], "start": batch["place"]["start"].cpu().double() / self._design.rate}

    def _warm_start(self, only: Sequence[str]) -> dict[str, Any]:
        source = self._settings.pretrained
        return {"init": [{"from": str(source), "only": only}]} if source else {}

    def _windows(self, split: str) -> Windows | None:
        settings = self._settings
        if split == "train":
            return self._training
        if files := files_of(settings, split):
            recordings = Recordings(Split(self._find(split, files)), self._rate, settings)
        elif split in self._splits:
            recordings = self._recordings(split)
        else:
            return None
        windows = self._cut(recordings)
        learnt = self._facts.learnt_until | dict.fromkeys(self._facts.learnt_from, 1.0)
        hashed = zip(recordings.entries, recordings.digests, strict=True)
        if seen := [
            e for e, digest in hashed if learnt.get(digest[:_HASH_DIGITS], 0) > recordings.part.start
        ]:
            say(
                f"Warning: this model or task.pretrained trains on {len(seen):,} of the {split} "
                f"recordings, such as {seen[0]}, which flatters the scores."
            )
        return windows

    def _find(self, split: str, paths: Sequence[Path]) -> list[Entry]:
        entries, self._other_files[split] = find_recordings(paths, self._settings)
        return entries

    def _add_to_overview(
        self, split: str, examples: Examples, classes: str = "", left_out: Sequence[str] = ()
    ) -> None:
        windows, settings = examples.windows, self._settings
        passed_over = [*self._other_files.get(split, ()), *summary.passed_over(windows), *left_out]
        faults = list(summary.faults(windows))
        if split == "train":
            faults += [*summary.unmatched_patterns(windows, settings.channels), *self._label_faults(windows)]
            if self._event_table:
                paths = [path for each in _SPLITS for path in files_of(settings, each)]
                passed_over += self._event_table.strays(find_recordings(paths, settings).entries)
        details = {
            "files": first_few(entry.name for entry in windows.recordings.entries),
            "channels": summary.channel_names(windows),
            "classes": classes,
            "example": examples.describe(0),
        }
        self._settings.overview.add(split, summary.headline(windows), details, passed_over, faults)

    def _label_faults(self, training: Windows) -> list[str]:
        return []

    def _class_names(self, training: Windows) -> list[str]:
        return []

    def _events_of(self, entries: Sequence[Entry]) -> list[list[Event]] | None:
        """Each recording's. None if the settings ask for none."""
        if self._event_table:
            return self._event_table.events_of(entries)
        return [annotations_of(entry) for entry in entries] if self._settings.annotations else None

    def _recordings(self, split: str) -> Recordings:
        """Of a share of task.train."""
        if split not in self._read:
            self._read[split] = Recordings(self._splits[split], self._rate, self._settings)
        return self._read[split]

    def _cut(self, recordings: Recordings, at_events: bool = True) -> Windows:
        events = self._events_of(recordings.entries) if at_events else None
        return Windows(recordings, events, self._rate, self._window, self._settings.stride)

    def _at_most_train_size(
        self, split: str, windows: Windows, classes: ArrayLike
    ) -> tuple[Windows, list[str]]:
        """A smaller set lies within a larger. With words on the rest."""
        if split != "train" or (size := self._settings.train_size) is None:
            return windows, []
        if (seed := self._settings.train_seed) is None:
            kept = windows.only(np.sort(np.random.RandomState(0).permutation(len(windows))[:size]))
        else:
            kept = windows.only(stratified(classes, size, seed))
        return kept, if_any(len(windows) - len(kept), "window", "beyond task.train_size")

    @cached_property
    def _splits(self) -> dict[str, Split]:
        return split_recordings(self._find("train", files_of(self._settings, "train")), self._settings)

    @cached_property
    def _event_table(self) -> EventTable | None:
        return EventTable(Path(path), self._settings) if (path := self._settings.events) else None

    @cached_property
    def _training(self) -> Windows:
        return self._cut(self._recordings("train"))

    @cached_property
    def _source(self) -> Facts | None:
        if not (path := self._settings.pretrained):
            return None
        return read_facts(Path(path), "spectrogram", Facts, f"task.pretrained, {path},")

    @cached_property
    def _rate(self) -> float:
        if known := self._reopened or self._source:
            return known.design.rate
        return self._settings.rate or own_rate(self._splits["train"].entries, self._settings)

    @cached_property
    def _window(self) -> float:
        """In seconds. The usual one is shortened if the recordings, or their parts, are all shorter."""
        if self._settings.window != WINDOW:
            return self._settings.window
        if self._reopened:
            return self._reopened.window or WINDOW
        shares = ["train"] if self._splits["train"].part == WHOLE else list(self._splits)
        lengths = [[len(trace.samples) for trace in self._recordings(split).traces] for split in shares]
        if min(map(max, lengths)) >= round(WINDOW * self._rate):
            return WINDOW
        # Not the shortest, which may be a scrap.
        window = min(sorted(each)[len(each) // 10] for each in lengths) / self._rate
        say(f"The recordings are too short for windows of {WINDOW:g} s, so each has {window:.4g} s.")
        return window

    @cached_property
    def _design(self) -> Design:
        given = self._settings.given_design
        if known := self._reopened or self._source:
            for name, value in given.items():
                # A rate that is given is that of the files, which are then resampled to the model's.
                if name != "rate" and value != (own := getattr(known.design, name)):
                    raise OnwardError(
                        f"task.{name} is {value}, and the trained model has {own}. Set it to null."
                    )
            return known.design
        design = Design.model_validate(given | {"rate": self._rate})
        if self._settings.segment == "auto":
            design = design.fitted(self._window)
        design.check()
        return design

    @cached_property
    def _facts(self) -> Facts:
        training, source = self._training, self._source
        facts = (source or Facts.model_construct(design=self._design)).model_copy(
            update={"classes": self._class_names(training)}
        )
        facts.inherited = hash_json([source.means, source.stds]) if source else ""
        facts.window = None if self._window == self._settings.window else self._window
        hashes, part = [d[:_HASH_DIGITS] for d in training.recordings.digests], training.recordings.part
        if part == WHOLE:
            facts.learnt_from = sorted({*facts.learnt_from, *hashes})
        else:
            until = facts.learnt_until
            facts.learnt_until = until | {each: max(part.stop, until.get(each, 0)) for each in hashes}
        if facts.design.zscore == "training" and not source:
            transform, step = Transform(facts, training.length), -(-len(training) // _WINDOWS_TO_MEASURE)
            frames = torch.cat(
                [transform.log_magnitudes(training.samples(i)) for i in range(0, len(training), step)]
            )
            stds, means = torch.std_mean(frames.double(), dim=0, correction=0)
            facts.means, facts.stds = means.tolist(), torch.where(stds > 0, stds, 1).tolist()
        return facts
