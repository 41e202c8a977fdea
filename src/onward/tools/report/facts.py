"""What the page says of one run, besides its curves."""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from onward.checkpoint.layout import SAMPLES
from onward.checkpoint.reading import readable
from onward.metrics.history import Event, changes_in, events_of
from onward.storage.folder import Folder
from onward.tools.pace import seconds_by_activity
from onward.tools.status import Status, status_of

_SAMPLES_OF_A_NAME = 4
_SAMPLE_BYTES = 8 * 2**20  # of a run
_LONGEST_TEXT = 4000


class Mark(NamedTuple):
    kind: str
    step: int
    text: str


class Sample(NamedTuple):
    step: int
    is_image: bool
    content: str
    """A PNG in base64, or a text."""


@dataclass
class Facts:
    status: Status
    settings: dict[str, str]
    marks: list[Mark]
    seconds: dict[str, float]
    samples: dict[str, list[Sample]]


def facts_of(folder: Folder) -> Facts:
    status = status_of(folder)
    folder.fetch_logs()
    newest, events = next(readable(folder), None), events_of(folder)
    settings = newest.manifest.identity if newest else {}
    if newest and "task" not in settings:  # an own loop has its rates in its optimizer alone
        settings = settings | newest.manifest.hyperparameters
    changes = changes_in(events)
    if changes and changes[-1]["event"] == "fork" and newest and newest.manifest.fork:  # not trained yet
        settings = settings | {key: change["now"] for key, change in changes[-1]["changes"].items()}
    best = [Mark("best", step, f"kept as {name}") for name, step in status["kept"].items() if "best" in name]
    return Facts(
        status,
        {key: _shown(value) for key, value in settings.items()},
        [*_restarts(events), *map(_change, changes), *best],
        seconds_by_activity(events),
        _samples(folder),
    )


def _restarts(events: list[Event]) -> Iterator[Mark]:
    cause = None
    for event in events:
        match event["event"]:
            case "start":
                if cause:
                    yield Mark("restart", event["step"], f"restarted after {cause}")
                cause = "a kill"
            case "stop":
                cause = f"a stop for {event.get('reason')}"
            case "fail":
                cause = f"a failure: {event.get('reason')}"
            case "leave":
                cause = "the loop was left"
            case "finish":
                cause = "it had finished"


def _change(event: Event) -> Mark:
    listed = [f"{key} {_shown(c['was'])} \u2192 {_shown(c['now'])}" for key, c in event["changes"].items()]
    opening = f"forked from {event.get('source')}" if event["event"] == "fork" else "changed"
    return Mark("change", event["step"], "; ".join([opening, *listed]))


def _samples(folder: Folder) -> dict[str, list[Sample]]:
    """Of each name the last, and a few on the way there."""
    files = defaultdict(list)
    for file in folder.names(SAMPLES):
        if match := re.fullmatch(r"(.*)-([0-9]{1,18})\.(png|txt)", file):
            files[match[1]].append((int(match[2]), match[3] == "png", f"{SAMPLES}/{file}"))
    samples: dict[str, list[Sample]] = defaultdict(list)
    room = _SAMPLE_BYTES
    for name, found in files.items():
        places = {round(n * (len(found) - 1) / (_SAMPLES_OF_A_NAME - 1)) for n in range(_SAMPLES_OF_A_NAME)}
        for step, is_image, file in (sorted(found)[place] for place in sorted(places, reverse=True)):
            if (size := folder.size(file)) is not None and size <= room:
                room, data = room - size, folder.read(file)
                text = base64.b64encode(data).decode() if is_image else data.decode(errors="replace")
                samples[name].insert(0, Sample(step, is_image, text if is_image else text[:_LONGEST_TEXT]))
    return dict(samples)


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
