"""The moments that windows are centred on, from EDF+ annotations or from a table."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from onward.errors import OnwardError
from onward.recipes.folders import Entry
from onward.recipes.spectrogram.formats import Event, annotations_of
from onward.recipes.spectrogram.settings import SpectrogramSettings
from onward.recipes.tables import read_table
from onward.recipes.tables.columns import fold
from onward.recipes.tables.texts import texts_in
from onward.record.progress import say

_COLUMNS = ("recording", "seconds", "label")


def events_of(entries: Sequence[Entry], settings: SpectrogramSettings) -> list[list[Event]] | None:
    """Each recording's. None if the settings ask for none."""
    if not settings.events:
        return [annotations_of(entry) for entry in entries] if settings.annotations else None
    by_name = _read(Path(settings.events), settings)
    owners: dict[str, Entry] = {}
    found: list[list[Event]] = []
    for entry in entries:
        names = [name for name in _names_of(entry) if name in by_name]
        for name in names:
            if (other := owners.setdefault(name, entry)) is not entry:
                raise OnwardError(
                    f"{settings.events}: {name!r} could be {other} or {entry}. Add the folder's name."
                )
        found.append(sorted(event for name in names for event in by_name[name]))
    return found


def mention_strays(entries: Sequence[Entry], settings: SpectrogramSettings) -> None:
    names = {name for entry in entries for name in _names_of(entry)}
    if strays := [name for name in _read(Path(settings.events or ""), settings) if name not in names]:
        say(f"Warning: {len(strays):,} recordings in task.events, such as {strays[0]!r}, are in no split.")


def _names_of(entry: Entry) -> list[str]:
    """With or without its folders and its suffix."""
    parts = PurePosixPath(fold(str(entry))).parts
    endings = [PurePosixPath(*parts[start:]) for start in range(len(parts))]
    return list(dict.fromkeys(str(name) for ending in endings for name in (ending, ending.with_suffix(""))))


def _read(path: Path, settings: SpectrogramSettings) -> dict[str, list[Event]]:
    table = read_table(path, {f"the {name} of task.events": name for name in _COLUMNS}, **settings._layout)
    by_name = defaultdict(list)
    for row, (name, time, label) in enumerate(zip(*texts_in(table, table.columns), strict=True)):
        try:
            seconds = float(time)
        except ValueError:
            seconds = math.nan
        if not (0 <= seconds < 1e9 and name.strip() and label.strip()):
            raise OnwardError(
                f"{table.where(row)} needs a recording, a label, and the seconds from its start as a number "
                "with a point for decimals."
            )
        by_name[fold(name).replace("\\", "/")].append(
            Event(seconds, unicodedata.normalize("NFKC", label).strip())
        )
    return by_name
