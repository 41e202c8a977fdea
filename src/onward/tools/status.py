"""Where a run stands. Reads manifests and the ends of logs, and does not load torch."""

from typing import Any

from onward.record.jsonl import EVENTS, METRICS, read_rows
from onward.record.progress import format_values
from onward.store.checkpoint import readable, saved_steps
from onward.store.folder import Folder, open_folder
from onward.store.layout import is_run, require_run
from onward.tools.log_search import rows_at

Status = dict[str, Any]
_TAIL_BYTES = 2**18


def read_status(location: str) -> Status | list[Status]:
    """One run's status, or a list of them for a folder of runs."""
    folder = open_folder(location)
    if not is_run(folder):
        children = (open_folder(folder.where(name)) for name in folder.names())
        if runs := [_status_of(child) for child in children if is_run(child)]:
            return runs
        require_run(folder)
    return _status_of(folder)


def format_status(status: Status | list[Status]) -> str:
    if isinstance(status, list):
        rows = [("run", "step", "state", "digest")]
        for run in status:
            step = "-" if run["step"] is None else str(run["step"])
            rows.append((run["dir"], step, run["state"], (run["digest"] or "-")[:12]))
    else:
        names = {
            step: [name for name, at in status["kept"].items() if at == step]
            for step in status["checkpoints"]
        }
        listed = {step: f"{step} ({', '.join(held)})" if held else str(step) for step, held in names.items()}
        scores = {
            f"  {step} {split}": format_values(values)
            for step in listed
            for split, values in status["checkpoint_metrics"][str(step)].items()
        }
        facts = {
            "run": status["dir"],
            "state": status["state"],
            "step": status["step"],
            "epoch": status["epoch"],
            "checkpoints": ", ".join(listed.values()) or "none",
            **scores,
            "damaged": ", ".join(map(str, status["damaged"])) or None,
            **{split: format_values(row) for split, row in status["metrics"].items()},
            "not exact": "; ".join(status["inexact"]) or None,
            "digest": status["digest"],
        }
        rows = [(name, str(value), "", "") for name, value in facts.items() if value is not None]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _status_of(folder: Folder) -> Status:
    folder.fetch_logs()
    saved = saved_steps(folder)
    manifests = [checkpoint.manifest for checkpoint in readable(folder)]
    whole = sorted(manifest.step for manifest in manifests)
    newest = manifests[0] if manifests else None
    rows = list(read_rows(folder.local / METRICS, _TAIL_BYTES))
    # A finished run that is being trained for longer logs further steps well before it saves one.
    finished = bool(newest and newest.progress.ended and not any(_is_after(row, newest.step) for row in rows))
    if newest and newest.is_scored_at_end:
        finished &= any(row.get("split") == "test" and row.get("step") == newest.step for row in rows)
    return {
        "dir": str(folder),
        "step": newest and newest.step,
        "epoch": newest and newest.progress.epoch,
        "finished": finished,
        "state": _state(folder, finished),
        "checkpoints": whole,
        "damaged": sorted(set(saved) & set(saved_steps(folder)) - set(whole)),
        "kept": newest.kept if newest else {},
        "digest": newest and newest.digest,
        "inexact": newest.inexact if newest else [],
        "metrics": {str(row.pop("split", "")): row for row in rows},
        "checkpoint_metrics": _scores_of(folder, whole),
    }


def _scores_of(folder: Folder, steps: list[int]) -> dict[str, dict[str, dict[str, Any]]]:
    """By step and split."""
    scores: dict[str, dict[str, dict[str, Any]]] = {str(step): {} for step in steps}
    if (folder.local / METRICS).is_file():
        with open(folder.local / METRICS, "rb") as log:
            rows = [row for step in steps for row in rows_at(log, step) if row.get("split") != "train"]
        for row in rows:
            step, split = row.pop("step"), str(row.pop("split", ""))
            if split == "test":  # logged at the end, but scored with the best weights
                step = row.pop("checkpoint", step)
            if row and str(step) in scores:
                scores[str(step)].setdefault(split, {}).update(row)
    return scores


def _is_after(row: dict[str, Any], step: int) -> bool:
    return isinstance(row.get("step"), int) and row["step"] > step


def _state(folder: Folder, finished: bool) -> str:
    turns = ("start", "stop", "fail", "finish")
    events = [row for row in read_rows(folder.local / EVENTS, _TAIL_BYTES) if row.get("event") in turns]
    last = events[-1] if events else {}
    match last.get("event"):
        case "stop":
            return f"stopped for {last.get('reason')}"
        case "fail":
            return f"failed: {last.get('reason')}"
    return "finished" if finished else "running, or killed"
