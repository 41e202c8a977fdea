"""A status as text, once or for as long as the run is live."""

import json
import sys
import time
from collections.abc import Iterator
from datetime import timedelta

from onward.metrics.progress import aligned, format_values
from onward.tools.status import Status, read_status

_WATCH_SECONDS = 1.0
_MOST_LISTED = 12


def format_status(status: Status | list[Status]) -> str:
    if isinstance(status, list):
        rows = [
            (run["dir"], progress_of(run), state_of(run), _time_left(run) or "-", _size(run))
            for run in status
        ]
        return aligned([("run", "step", "state", "time left", "disk"), *rows])
    best = dict(status["best"] or {})
    facts = {
        "run": status["dir"],
        "state": state_of(status),
        "step": progress_of(status),
        "time left": _time_left(status),
        "epoch": status["epoch"],
        **{split: format_values(row) for split, row in status["metrics"].items()},
        "best": f"step {best.pop('step')}" if best else None,
        **{f"  {split}": format_values(values) for split, values in best.items()},
        **_checkpoints(status),
        "damaged": ", ".join(map(str, status["damaged"])) or None,
        "unhealthy": status["unhealthy"] if status["unhealthy"] != status["reason"] else None,
        "last healthy": status["last_healthy"],
        "not exact": "; ".join(status["inexact"]) or None,
        "digest": status["digest"],
        "disk": _size(status),
    }
    if status["state"] in ("stopped", "failed"):
        facts["resume"] = status["resume"] or "run your script or notebook again"
    return aligned([(name, str(value)) for name, value in facts.items() if value is not None])


def watch(location: str, as_json: bool) -> None:
    """A terminal is redrawn. Anywhere else, each new status is printed."""
    statuses = _while_live(location)
    if sys.stdout.isatty() and not as_json:
        from rich.live import Live
        from rich.text import Text

        with Live(auto_refresh=False) as screen:
            for status in statuses:
                screen.update(Text(format_status(status)), refresh=True)
        return
    for status in statuses:
        print(json.dumps(status) if as_json else f"{format_status(status)}\n", flush=True)


def _while_live(location: str) -> Iterator[Status | list[Status]]:
    shown = None
    while True:
        began = time.monotonic()
        if (status := read_status(location)) != shown:
            yield (shown := status)
        if all(run["state"] != "live" for run in (status if isinstance(status, list) else [status])):
            return
        time.sleep(max(_WATCH_SECONDS, 4 * (time.monotonic() - began)))  # a bucket bills each look


def state_of(status: Status) -> str:
    return f"{status['state']}: {status['reason']}" if status["reason"] else str(status["state"])


def progress_of(status: Status) -> str:
    reached, last = status["reached"], status["last_step"]
    return f"{reached} of {last} ({min(100, 100 * reached // last)}%)" if last else str(reached)


def _time_left(status: Status) -> str | None:
    is_known = status["seconds_left"] is not None and status["reached"] != status["last_step"]
    return str(timedelta(seconds=round(min(status["seconds_left"], 1e12)))) if is_known else None


def _size(status: Status) -> str:
    from rich.filesize import decimal

    return decimal(status["bytes"])


def _checkpoints(status: Status) -> dict[str, str]:
    steps, names = status["checkpoints"][-_MOST_LISTED:], dict[int, list[str]]()
    for name, step in status["kept"].items():
        names.setdefault(step, []).append(name)
    listed = [f"{step} ({', '.join(names[step])})" if step in names else str(step) for step in steps]
    if earlier := len(status["checkpoints"]) - len(steps):
        listed.insert(0, f"{earlier} earlier ones")
    scores = {
        f"  {step} {split}": format_values(values)
        for step in steps
        for split, values in status["checkpoint_metrics"][str(step)].items()
        if step != status["kept"].get("best")
    }
    return {"checkpoints": ", ".join(listed) or "none", **scores}
