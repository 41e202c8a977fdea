"""Finds where two series of starts first part ways."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import zip_longest
from typing import NamedTuple

from onward.metrics.jsonl import METRICS
from onward.run.kill_plan import stand_in
from onward.tools.drill.starts import Row, Start

Key = tuple[str, int, int, bool]


class Difference(NamedTuple):
    """The first place where a series of starts differs from the undisturbed run."""

    run: str
    step: int
    parts: dict[str, tuple[str | None, str | None]]
    """What differs, with its value undisturbed and otherwise."""
    start: Start


def key_of(row: Row) -> Key:
    return row["run"], row["step"], row["epoch"], row["ended"]


def first_difference(undisturbed: Start, starts: Sequence[Start], whole: bool) -> Difference | None:
    """Unless `whole`, the starts were cut short, and their log may be too."""
    expected = {key_of(row): row["parts"] for row in undisturbed.boundaries()}
    runs = list(dict.fromkeys(run for run, *_ in expected))
    found = [d for run in runs if (d := _in_the_log(run, undisturbed, starts, whole))]
    if in_state := next(_in_the_state(expected, starts), None):
        found.insert(0, in_state)
    if whole and not found:
        reached = {key_of(row) for start in starts for row in start.boundaries()}
        missed = [key for key in expected if key not in reached][:1]
        found = [
            Difference(run, step, {"the loop": ("gets here", "does not")}, starts[-1])
            for run, step, *_ in missed
        ]
    return min(found, key=lambda d: (runs.index(d.run) if d.run in runs else -1, d.step), default=None)


def _in_the_state(expected: dict[Key, Row], starts: Sequence[Start]) -> Iterator[Difference]:
    for start in starts:
        for row in start.boundaries():
            run, step, _, ended = key = key_of(row)
            if key not in expected:
                ours = "ends" if ended else "goes on"
                yield Difference(run, step, {"the loop": ("goes on" if ended else "has ended", ours)}, start)
                continue
            was, now = expected[key], row["parts"]
            # A start's first boundary follows no batch.
            names = [name for name in was | now if name in now or not name.startswith("the ")]
            if parts := {
                name: (was.get(name), now.get(name)) for name in names if was.get(name) != now.get(name)
            }:
                yield Difference(run, step, parts, start)


def _in_the_log(run: str, undisturbed: Start, starts: Sequence[Start], whole: bool) -> Difference | None:
    paths = [stand_in(start.directory, run) / METRICS for start in (undisturbed, starts[0])]
    with ExitStack() as files:
        logs = [files.enter_context(open(path, "rb")) if path.exists() else () for path in paths]
        for ours, theirs in zip_longest(*logs, fillvalue=b""):
            if not whole and not theirs.endswith(b"\n"):
                return None
            if ours != theirs:
                return _between_rows(run, json.loads(ours or "{}"), json.loads(theirs or "{}"), starts)
    return None


def _between_rows(run: str, was: Row, now: Row, starts: Sequence[Start]) -> Difference:
    step = min(row["step"] for row in (was, now) if row)
    parts: dict[str, tuple[str | None, str | None]] = {}
    if all(was.get(name) == now.get(name) for name in ("step", "split")):
        pairs = {name: (json.dumps(was.get(name)), json.dumps(now.get(name))) for name in was | now}
        parts = {f"the logged `{name}`": (a[:80], b[:80]) for name, (a, b) in pairs.items() if a != b}
    parts = parts or {f"a row of {METRICS}": (json.dumps(was)[:200], json.dumps(now)[:200])}
    # The row was written by the last start that went on from before its step.
    earlier = [
        start for start in starts if (first := next(start.rows_of(run), None)) and first["step"] < step
    ]
    return Difference(run, step, parts, (earlier or starts)[-1])
