"""Reads where a run stands from its manifests and the ends of its logs, and shows it. It loads no torch."""

import json
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from textwrap import shorten
from typing import IO, Any

from onward.checkpoint.cadence import choose_interval, latest_cost
from onward.checkpoint.layout import CONFIG, FORKING, read_run_file, runs_in
from onward.checkpoint.manifest import FOUND, Manifest
from onward.checkpoint.reading import readable, saved_steps
from onward.metrics.account import goodput, latest_seconds, uptime
from onward.metrics.history import Event, last_turn, sound_events
from onward.metrics.jsonl import EVENTS, METRICS
from onward.metrics.progress import aligned, format_values
from onward.redaction import redacted, redacted_command
from onward.storage import lease
from onward.storage.folder import Folder, open_folder
from onward.storage.lease import LEASE
from onward.tools.contrast import best_score, differing, shown, stored_settings
from onward.tools.grid.names import keys_in
from onward.tools.log_search import last_rows, open_log, rows_at
from onward.tools.pace import last_step_of, seconds_a_step

Status = dict[str, Any]
_TAIL_BYTES = 2**18
_WATCH_SECONDS = 1.0
_MOST_LISTED = 12
_MOST_SETTINGS = 4
_LONGEST_STATE = 48


def read_status(location: str) -> Status | list[Status]:
    """Return one run's status, or a list of them for a folder of runs."""
    folder = open_folder(location)
    runs = runs_in(folder)
    return status_of(folder) if runs == [folder] else statuses_of(runs)


def statuses_of(runs: list[Folder]) -> list[Status]:
    """Return the runs' statuses, each with the settings in which they differ and its best score."""
    configs = list(map(stored_settings, runs))
    return [
        status | {"settings": settings, "score": best_score(status["best"], config)}
        for status, settings, config in zip(map(status_of, runs), differing(configs), configs, strict=True)
    ]


def status_of(folder: Folder) -> Status:
    # The lease first: a run that ends meanwhile must not be taken for a killed one.
    holder = lease.parse(folder.read_if_there(LEASE))
    is_live = lease.is_live(holder)
    saved = saved_steps(folder)
    manifests = [checkpoint.manifest for checkpoint in readable(folder)]
    whole = sorted(manifest.step for manifest in manifests)
    newest = manifests[0] if manifests else None
    with open_log(folder, METRICS) as log:
        rows, scores = last_rows(log, _TAIL_BYTES), _scores_of(log, manifests[::-1])
    with open_log(folder, EVENTS) as log:
        events = sound_events(last_rows(log, _TAIL_BYTES))
    facts = read_run_file(folder)

    turns = [event["event"] for event in events if event["event"] in ("loop", "finish")]
    finished = _is_finished(newest, rows) and turns[-1:] != ["loop"]
    state, reason = _state(events, finished, is_live, was_held=bool(holder))
    if finished and newest and newest.is_poisoned():
        finished, state, reason = False, "failed", newest.fault
    if FORKING in folder.names() and not is_live:
        state, reason = "failed", "the fork was cut short"
    reached = newest.step if newest else 0
    if state == "live":
        reached = max(reached, holder["step"], *(row["step"] for row in rows[-1:]))
    last_step = reached if state == "finished" else last_step_of(facts.get("length"), newest)
    pace = seconds_a_step(events, holder if is_live else None)
    seconds = latest_seconds(events, newest.step if newest else 0)
    kept, found = newest.kept if newest else {}, newest and newest.objects.get(FOUND)
    return {
        "dir": str(folder),
        "state": state,
        "reason": reason,
        "finished": finished,
        "step": newest and newest.step,
        "epoch": newest and newest.progress.epoch,
        "reached": reached,
        "last_step": last_step,
        "seconds_left": round(max(0, last_step - reached) * pace, 1) if pace and last_step else None,
        "goodput": goodput(seconds),
        "seconds": seconds,
        "save_every": _save_interval(folder, facts, events, newest),
        "suspects": [
            event["reason"] for event in events if event["event"] == "suspect" and "reason" in event
        ],
        "checkpoints": whole,
        "damaged": sorted(set(saved) & set(saved_steps(folder)) - set(whole)),
        "kept": kept,
        "best": {"step": kept["best"], **scores.get(str(kept["best"]), {})} if "best" in kept else None,
        "unhealthy": newest and newest.fault,
        "last_healthy": newest and newest.last_finite_step,
        "digest": newest and newest.digest,
        "inexact": newest.inexact if newest else [],
        "verified": _verified(events),
        "found": newest.found_sizes if newest else {},
        "not_saved": [str(lost[0]) for lost in found.state["lost"] if lost[4]] if found else [],
        "metrics": redacted({str(row.pop("split", "")): row for row in rows}),
        "checkpoint_metrics": scores,
        "bytes": folder.bytes_used(),
        "resume": _resume_command(folder, facts, newest),
    }


def _save_interval(
    folder: Folder, facts: dict[str, Any], events: list[Event], newest: Manifest | None
) -> dict[str, str] | None:
    if given := facts.get("save_every"):
        return {"interval": str(given), "reason": "as given"}
    if not (seconds := latest_seconds(events, 0)):
        return None
    if newest and newest.progress.epoch and not newest.progress.examples:
        return {"interval": "1 epoch", "reason": "the loop can save only between epochs"}
    failures = max(event.get("failures", 0) for event in events)
    interval, reason = choose_interval(latest_cost(events), uptime(seconds), failures, folder.is_local)
    return {"interval": f"{interval:.0f} s", "reason": reason}


def _verified(events: list[Event]) -> bool | None:
    """Tell how the latest resume compared with its witness. None if it had none, or there was no resume."""
    verdicts = [event.get("verified") for event in events if event["event"] == "verify"]
    return verdicts[-1] if verdicts and isinstance(verdicts[-1], bool) else None


def _is_finished(newest: Manifest | None, rows: list[dict[str, Any]]) -> bool:
    # A finished run that is being trained for longer logs further steps well before it saves one.
    if not (newest and newest.progress.ended) or any(row["step"] > newest.step for row in rows):
        return False
    is_scored = any(row.get("split") == "test" and row["step"] == newest.step for row in rows)
    return is_scored or not newest.is_scored_at_end


def _state(events: list[Event], finished: bool, is_live: bool, was_held: bool) -> tuple[str, str | None]:
    last = last_turn(events)
    turn, reason = last.get("event"), last.get("reason")
    if is_live and not (finished and turn == "finish"):
        return "live", None
    if turn in ("stop", "fail", "hang"):
        return "stopped" if turn == "stop" else "failed", f"{'it hung, as ' * (turn == 'hang')}{reason}"
    if finished:
        return "finished", None
    if turn == "fork":
        return "stopped", "forked, and not trained yet"
    return "stopped", "killed" if was_held else "left before its end"


def _scores_of(log: IO[bytes], manifests: list[Manifest]) -> dict[str, dict[str, dict[str, Any]]]:
    """Return the scores that were logged for the checkpoints, by step and split."""
    scores: dict[str, dict[str, dict[str, Any]]] = {str(manifest.step): {} for manifest in manifests}
    for manifest in manifests:
        for row in rows_at(log, manifest.step, near=manifest.log.length):
            step, split = row.pop("step"), str(row.pop("split", ""))
            if split == "test":  # logged at the end, but scored with the best weights
                step = row.pop("checkpoint", step)
            if row and str(step) in scores and split not in ("train", "skipped"):
                scores[str(step)].setdefault(split, {}).update(row)
    return scores


def _resume_command(folder: Folder, facts: dict[str, Any], newest: Manifest | None) -> str | None:
    """Return the command that resumes the run, or None for a loop in a notebook."""
    processes = newest.processes if newest else 1
    torchrun = ["torchrun", "--nproc-per-node", str(processes)]
    if folder.size(CONFIG) is not None:
        return shlex.join([*([*torchrun, "-m"] if processes > 1 else []), "onward", "train", folder.location])
    with suppress(LookupError, TypeError, ValueError):
        python, *arguments = redacted_command(facts["command"]["words"])  # format 1 stored secrets
        words = [*(torchrun if processes > 1 else [python]), *arguments]
        return f"cd {shlex.quote(facts['command']['in'])} && {shlex.join(words)}"
    return None


def format_status(status: Status | list[Status]) -> str:
    if isinstance(status, list):
        return _table(status)
    best = dict(status["best"] or {})
    facts = {
        "run": status["dir"],
        "state": state_of(status),
        "step": progress_of(status),
        "time left": _time_left(status),
        **_time(status),
        "epoch": status["epoch"],
        **{split: format_values(row) for split, row in status["metrics"].items()},
        "best": f"step {best.pop('step')}" if best else None,
        **{f"  {split}": format_values(values) for split, values in best.items()},
        **_checkpoints(status),
        "saves every": status["save_every"] and "{interval} ({reason})".format(**status["save_every"]),
        "suspect": "; ".join(map(str, status["suspects"][-3:])) or None,
        "damaged": ", ".join(map(str, status["damaged"])) or None,
        "unhealthy": status["unhealthy"] if status["unhealthy"] != status["reason"] else None,
        "last healthy": status["last_healthy"],
        "not exact": "; ".join(status["inexact"]) or None,
        "last resume": {True: "verified", False: "came out otherwise", None: None}[status["verified"]],
        "found state": _found(status),
        "not saved": ", ".join(status["not_saved"]) or None,
        "digest": status["digest"],
        "disk": _size(status),
    }
    if status["state"] in ("stopped", "failed"):
        facts["resume"] = status["resume"] or "run your script or notebook again"
    return aligned([(name, str(value)) for name, value in facts.items() if value is not None])


def _table(runs: list[Status]) -> str:
    named = {key for run in runs for key in keys_in(run["dir"].rpartition("/")[2])}
    keys = sorted({key for run in runs for key in run["settings"]}, key=lambda key: (key not in named, key))
    most = max(_MOST_SETTINGS, len(named))
    columns = {"run": [run["dir"] for run in runs], "step": list(map(progress_of, runs))}
    columns["state"] = [shorten(state_of(run), _LONGEST_STATE, placeholder="...") for run in runs]
    columns |= {key: [shown(run["settings"], key) for run in runs] for key in keys[:most]}
    if any(run["score"] for run in runs):
        columns["best"] = [format_values(run["score"]) if run["score"] else "-" for run in runs]
    columns |= {"time left": [_time_left(run) or "-" for run in runs], "disk": list(map(_size, runs))}
    more = "\nMore settings differ, and --json lists them all." if keys[most:] else ""
    return aligned([list(columns), *zip(*columns.values(), strict=True)]) + more


def watch(location: str, as_json: bool) -> None:
    """Show the status while the run is live: redrawn on a terminal, and printed on each change elsewhere."""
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
        time.sleep(max(_WATCH_SECONDS, 4 * (time.monotonic() - began)))  # a bucket charges for each request


def state_of(status: Status) -> str:
    return f"{status['state']}: {status['reason']}" if status["reason"] else str(status["state"])


def progress_of(status: Status) -> str:
    reached, last = status["reached"], status["last_step"]
    return f"{reached} of {last} ({min(100, 100 * reached // last)}%)" if last else str(reached)


def _time_left(status: Status) -> str | None:
    is_known = status["seconds_left"] is not None and status["reached"] != status["last_step"]
    return str(timedelta(seconds=round(min(status["seconds_left"], 1e12)))) if is_known else None


def _time(status: Status) -> dict[str, str]:
    if status["goodput"] is None:
        return {}
    total = sum(status["seconds"].values())
    shares = ", ".join(
        f"{name} {each / total:.1%}" for name, each in status["seconds"].items() if each >= total / 2000
    )
    return {"goodput": f"{status['goodput']:.1%} of {timedelta(seconds=round(total))}", "  time": shares}


def _size(status: Status) -> str:
    from rich.filesize import decimal

    return decimal(status["bytes"])


def _found(status: Status) -> str | None:
    from rich.filesize import decimal

    largest = sorted(status["found"].items(), key=lambda item: -item[1])
    more = [f"and {len(largest) - _MOST_LISTED} more"] * (len(largest) > _MOST_LISTED)
    return ", ".join([*(f"{name} ({decimal(size)})" for name, size in largest[:_MOST_LISTED]), *more]) or None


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
