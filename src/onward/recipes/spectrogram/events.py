"""The moments that windows are centred on, as a table lists them."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from onward import OnwardError
from onward.recipes.common.folders import Entry
from onward.recipes.common.one_column import number_in
from onward.recipes.common.summaries import first_few, if_any
from onward.recipes.common.tables import read_table
from onward.recipes.common.tables.columns import fold
from onward.recipes.common.tables.texts import texts_in
from onward.recipes.spectrogram.formats import Event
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
