"""Fills in the page. Jinja escapes all that comes from a run, and the script sets only text."""

import base64
import hashlib
import re
from collections.abc import Sequence
from datetime import timedelta
from importlib.resources import files
from typing import IO, Any

from jinja2 import Environment, StrictUndefined

from onward.checkpoint.layout import runs_in
from onward.errors import OnwardError
from onward.inference.outputs import OutputFile
from onward.inference.staging import writing
from onward.metrics.jsonl import METRICS
from onward.metrics.progress import format_values
from onward.storage.folder import Folder, open_folder
from onward.tools.pace import ACTIVITIES
from onward.tools.report.curves import MOST_CURVES, read_curves
from onward.tools.report.facts import Facts, facts_of
from onward.tools.status_text import progress_of, state_of

MOST_RUNS = 50
_OPENING = re.compile(r"<!doctype html>.*<title>[^<]* · Onward</title>".encode(), re.DOTALL)


class _ReportFile(OutputFile):
    """Known by its title, so it needs no checksum beside it."""

    def _is_own(self) -> bool:
        with self.folder.open(self.name) as file:
            return bool(_OPENING.match(file.read(2**12)))

    def _claim(self, file: IO[bytes]) -> None:
        pass


def write_report(locations: Sequence[str], out: str) -> str:
    """Returns what to tell the user."""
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
    runs = [facts_of(folder) for folder in folders]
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
    """Those that differ between the runs, and the others."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: [run.settings.get(key, "") for run in runs] for key in keys}
    differing = {key: row for key, row in values.items() if len(set(row)) > 1}
    return differing, {key: row[0] for key, row in values.items() if key not in differing}


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
