"""Fills in the page. Jinja escapes all that comes from a run, and the script sets only text."""

import base64
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from importlib.resources import files
from typing import IO, Any, NamedTuple

from jinja2 import Environment, StrictUndefined

from onward.checkpoint.layout import SAMPLES, runs_in
from onward.checkpoint.reading import readable
from onward.errors import OnwardError
from onward.inference.outputs import OutputFile
from onward.inference.staging import writing
from onward.metrics.account import ACTIVITIES
from onward.metrics.history import Event, changes_in, events_of
from onward.metrics.jsonl import METRICS
from onward.metrics.progress import format_values
from onward.storage.folder import Folder, open_folder
from onward.tools.report.curves import MOST_CURVES, read_curves
from onward.tools.status import Status, progress_of, state_of, status_of

MOST_RUNS = 50
_OPENING = re.compile(r"<!doctype html>.*<title>[^<]* · Onward</title>".encode(), re.DOTALL)
_SAMPLES_OF_A_NAME = 4
_SAMPLE_BYTES = 8 * 2**20  # of a run
_LONGEST_TEXT = 4000


class Mark(NamedTuple):
    """A restart, a change or a best checkpoint, drawn on the charts at its step."""

    kind: str
    step: int
    text: str


class Sample(NamedTuple):
    """An image or a text that the task made at a step."""

    step: int
    is_image: bool
    content: str
    """A PNG in base64, or a text."""


@dataclass
class Facts:
    """What the page says of one run, besides its curves."""

    status: Status
    settings: dict[str, str]
    marks: list[Mark]
    seconds: dict[str, float]
    samples: dict[str, list[Sample]]


class _ReportFile(OutputFile):
    """Writes the page. An earlier report is known by its title, so it needs no checksum beside it."""

    def _is_own(self) -> bool:
        with self.folder.open(self.name) as file:
            return bool(_OPENING.match(file.read(2**12)))

    def _record_checksum(self, file: IO[bytes]) -> None:
        pass


def write_report(locations: Sequence[str], out: str) -> str:
    """Write the page for some runs or folders of runs, and return a message for the user."""
    if not out.lower().endswith((".html", ".htm")):
        raise OnwardError(f"--out is {out}. Give a name that ends in .html.")
    found = (run for location in locations for run in runs_in(open_folder(location)))
    folders = list({folder.key: folder for folder in found}.values())
    if len(folders) > MOST_RUNS:
        raise OnwardError(f"That is {len(folders)} runs, and a report holds {MOST_RUNS}. Name some of them.")
    target = _ReportFile(out, "report")
    target.require_replaceable()
    page = _page(folders)
    with writing(out), target.replacing() as file:
        file.write(page.encode(errors="replace"))
    return f"Wrote {out}, on {len(folders)} run{'s' * (len(folders) > 1)}."


def _page(folders: list[Folder]) -> str:
    runs = [_facts_of(folder) for folder in folders]
    curves = [read_curves(folder.local / METRICS) for folder in folders]
    drawn = [
        {
            "name": run.status["dir"],
            "marks": [mark._asdict() for mark in run.marks],
            "curves": [{"name": name, "split": split, **c.as_json()} for (name, split), c in own.items()],
        }
        for run, own in zip(runs, curves, strict=True)
    ]
    differing, shared = _settings(runs)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"duration": _duration, "scores": format_values}
    environment.filters |= {"state": state_of, "progress": progress_of}
    script = _asset("charts.js")
    return environment.from_string(_asset("page.html")).render(
        runs=runs,
        drawn=drawn,
        differing=differing,
        shared=shared,
        activities=ACTIVITIES,
        is_thinned=any(curve.is_thinned for own in curves for curve in own.values()),
        most_curves=MOST_CURVES if MOST_CURVES in map(len, curves) else None,
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _settings(runs: list[Facts]) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """Return the settings that differ between the runs, and those that they share."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: [run.settings.get(key, "") for run in runs] for key in keys}
    differing = {key: row for key, row in values.items() if len(set(row)) > 1}
    return differing, {key: row[0] for key, row in values.items() if key not in differing}


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _facts_of(folder: Folder) -> Facts:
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
        status["seconds"],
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
    """Read the last sample of each name, and a few earlier ones."""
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
