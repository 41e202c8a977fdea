"""Trains a copy of a checkpoint up to the step, logging every step, and compares that with the run's log."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from onward.errors import OnwardError
from onward.parallel.launch import join
from onward.record.jsonl import METRICS, read_rows
from onward.record.progress import hushed
from onward.store.checkpoint import Checkpoint, readable, saved_steps
from onward.store.folder import Folder, open_folder
from onward.store.layout import CONFIG, require_run
from onward.store.manifest import LogMark
from onward.store.scratch import make_scratch
from onward.tools.copying import copy_checkpoint
from onward.tools.history import changes_in, config_at, events_of
from onward.tools.log_search import training_rows_around
from onward.tools.opening import damage_explained
from onward.tools.replay.findings import Findings, Row
from onward.tools.replay.retrainer import Retrainer
from onward.tools.staging import writing
from onward.tools.trust import require_code_outside
from onward.training.config import merged
from onward.training.job import job_from_tree, stored_config

# None of these changes a step. With `skip`, one that is not finite is logged instead of raised.
_IN_SCRATCH = {
    "workers": 0,
    "nonfinite": "skip",
    "time_limit": None,
    "requeue": False,
    "checkpoint": {"every": "1000d", "keep": 1, "milestones": None},
    "log": {"every": 1, "trackers": []},
    "samples": {"every": None, "at": []},
}


def replay_step(location: str, step: int, overrides: Mapping[str, Any]) -> Findings:
    """`step` is counted from 1, as in the log."""
    if join().size > 1:
        raise OnwardError("A replay runs in one process, however many trained. Give it without torchrun.")
    folder = open_folder(location)
    require_run(folder)
    if folder.size(CONFIG) is None:
        raise OnwardError(
            f"A loop of your own made {folder}, so only your script can compute its steps. "
            "Branch it with `onward fork`, and run the script on the fork."
        )
    folder.fetch_logs()
    config, events = stored_config(location), events_of(folder)
    require_code_outside(folder, config, overrides)
    before, holding = training_rows_around(folder.local / METRICS, step)
    first, last = before["step"] + 1 if before else 1, holding["step"] if holding else step
    reached = max(first - 1, *saved_steps(folder), *(event["step"] for event in events), 0)
    # A run that fails or is killed does so in a step that it has not logged.
    has_finished = bool(events) and events[-1].get("event") == "finish"
    if not holding and step > reached + (not has_finished):
        raise OnwardError(f"{folder} has got as far as step {reached}. Give a --step from 1 to that.")

    # From before the row's first step if possible, since a spike in the log may be any of its steps.
    earlier = [checkpoint for checkpoint in readable(folder) if checkpoint.step < step]
    checkpoint = next((each for each in earlier if each.step < first), earlier[0] if earlier else None)
    findings = Findings(step, checkpoint.step if checkpoint else None)
    scratch = Folder(str(make_scratch(findings) / "run"))
    if checkpoint:
        with damage_explained(folder, cure="; move that one out of the folder"), writing(scratch.location):
            checkpoint.verify()
            copy_checkpoint(checkpoint, scratch, checkpoint.manifest.model_copy(update={"log": LogMark()}))

    changes, start = changes_in(events), checkpoint.step if checkpoint else 0
    turns = sorted({start, last, *(change["step"] for change in changes if start < change["step"] < last)})
    for here, there in pairwise(turns):
        tree = merged(merged(config_at(here, config, changes), overrides), _IN_SCRATCH)
        expected = [key for change in changes if change["step"] == here for key in change["changes"]]
        with hushed():
            retrainer = Retrainer(job_from_tree(tree | {"dir": scratch.location}), findings, location)
            retrainer.train_until(there, expected, saves=there < last)
    if not findings.examples:
        raise OnwardError(f"{folder} has no step {step}: it ends before that, or starts after it.")
    _compare(findings, folder, scratch, checkpoint, first, holding or before)
    return findings


def _compare(
    findings: Findings,
    folder: Folder,
    scratch: Folder,
    checkpoint: Checkpoint | None,
    first: int,
    logged: Mapping[str, Any] | None,
) -> None:
    rows = [row for row in read_rows(scratch.local / METRICS) if "loss" in row]
    losses = {row["step"]: float(row["loss"]) for row in rows if row["split"] == "train"}
    shown = losses | {row["step"]: float(row["loss"]) for row in rows if row["split"] == "skipped"}
    findings.loss = shown.get(findings.step)
    findings.losses = {step: loss for step, loss in sorted(shown.items()) if step >= first}
    start = checkpoint.step if checkpoint else 0
    if not logged or "loss" not in logged or logged["step"] <= start:
        return
    previous, _ = training_rows_around(folder.local / METRICS, logged["step"])
    opens = previous["step"] + 1 if previous else 1
    # Summed as the run did: from what the checkpoint had not written yet, one step after another.
    unwritten = checkpoint.manifest.log.window if checkpoint and opens <= start else {}
    total, steps = unwritten.get("loss", (0.0, 0))
    for step in range(opens, logged["step"] + 1):
        if step in losses:
            total, steps = total + losses[step], steps + 1
    findings.row = Row(opens, logged["step"], float(logged["loss"]), total / steps if steps else math.nan)
