"""Trains a copy of a checkpoint up to the step, logging every step, and compares that with the run's log."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from onward.checkpoint.identity import DATA_CONTENTS
from onward.checkpoint.layout import CONFIG, require_run
from onward.checkpoint.manifest import LogMark, checksum
from onward.checkpoint.reading import Checkpoint, readable, saved_steps
from onward.distributed.launch import join
from onward.errors import OnwardError
from onward.inference.opening import damage_explained
from onward.inference.overrides import keys_under
from onward.inference.staging import writing
from onward.inference.trust import require_code_outside
from onward.metrics.history import Event, changes_in, config_at, events_of, last_turn, origin_of, undone_since
from onward.metrics.jsonl import METRICS, is_number, read_rows
from onward.metrics.progress import hushed
from onward.storage.folder import Folder, open_folder
from onward.storage.scratch import make_scratch
from onward.tools.copying import copy_checkpoint, while_kept
from onward.tools.log_search import training_rows_around
from onward.tools.replay.callback import ReplayCallback
from onward.tools.replay.findings import Findings, Row
from onward.tools.replay.script import replay_script
from onward.tools.replay.script_findings import ScriptFindings
from onward.trainer.config.setting_types import flattened
from onward.trainer.config.train_config import config_from_tree, stored_config
from onward.trainer.config.trees import merged, parse_overrides
from onward.trainer.trainer import Trainer
from onward.trainer.unused import refuse_unused

# None of these changes a step. With `skip`, one that is not finite is logged instead of raised.
# Validations and samples stay, since a forward pass may write to the weights.
_IN_SCRATCH = {
    "workers": 0,
    "nonfinite": "skip",
    "time_limit": None,
    "requeue": False,
    "checkpoint": {"every": "1000d", "keep": 1, "milestones": None},
    "log": {"every": 1, "trackers": []},
}


def replay_step(
    location: str, step: int, words: Sequence[str], is_command: bool
) -> Findings | ScriptFindings:
    """`step` is counted from 1, as in the log. `words` are an own loop's command, or else overrides."""
    if join().size > 1:
        raise OnwardError("A replay runs in one process, however many trained. Give it without torchrun.")
    folder = open_folder(location)
    require_run(folder)
    folder.fetch_logs()
    events = events_of(folder)
    before, holding = training_rows_around(folder.local / METRICS, step)
    steps = [*saved_steps(folder), *(event["step"] for event in events)]
    reached = max(before["step"] if before else origin_of(events), *steps, 0)
    # A run that is killed is so in a step that it has not told of.
    has_ended = last_turn(events).get("event", "start") not in ("start", "loop")
    if not holding and step > reached + (not has_ended):
        raise OnwardError(f"{folder} has got as far as step {reached}. Give a --step from 1 to that.")
    if folder.size(CONFIG) is None:
        return replay_script(folder, events, step, words if is_command else [])
    if is_command and words:
        raise OnwardError(f"The trainer made {folder}, so a replay needs no command. Leave out the --.")
    return _replay_task(folder, events, step, parse_overrides(list(words)))


def _replay_task(folder: Folder, events: list[Event], step: int, overrides: Mapping[str, Any]) -> Findings:
    ignored = keys_under([*flattened(_IN_SCRATCH), "dir", "steps", "epochs"], flattened(overrides))
    refuse_unused((key, "a replay trains a scratch copy, in one process and up to --step") for key in ignored)
    location, config, origin = folder.location, stored_config(folder.location), origin_of(events)
    before, holding = training_rows_around(folder.local / METRICS, step)
    first, last = (before["step"] if before else origin) + 1, holding["step"] if holding else step

    changes, checkpoints = changes_in(events), list(readable(folder))
    # Only the step's own data can be expected to be there, so the replay crosses no change of it.
    new_data = [change["step"] for change in changes if {"data", DATA_CONTENTS} & {*change["changes"]}]
    if cut := min((at for at in new_data if step <= at < last), default=None):
        last, holding = cut, None
    since = max((at for at in new_data if at < step), default=0)
    checkpoint = _where_to_start([each for each in checkpoints if each.step < step], since, first)
    findings = Findings(step, checkpoint.step if checkpoint else None)
    scratch = Folder(str(make_scratch(findings) / "run"))
    if checkpoint:
        manifest = checkpoint.manifest.model_copy(update={"log": LogMark(checksum=checksum(b""))})
        cure = "; move that one out of the folder"
        with damage_explained(folder, cure), writing(scratch.location), while_kept(checkpoint):
            checkpoint.verify()
            copy_checkpoint(checkpoint, scratch, manifest)

    start = checkpoint.step if checkpoint else 0
    latest = checkpoints[0].manifest.identity if checkpoints else {}
    turns = sorted({start, last, *(change["step"] for change in changes if start < change["step"] < last)})
    for here, there in pairwise(turns):
        tree = merged(merged(config_at(here, config, changes), overrides), _IN_SCRATCH)
        require_code_outside(folder, tree, overrides)  # the events may name other code than the config
        with hushed():
            trainer = Trainer(config_from_tree(tree | {"dir": scratch.location}), is_replay=True)
            replay = ReplayCallback(trainer, findings, location, until=there, saves=there < last)
            replay.train(latest | undone_since(here, changes))
    if not findings.examples:
        raise OnwardError(f"{folder} has no step {step}: it ends before that, or starts after it.")
    _compare(findings, folder, scratch, checkpoint, first, holding or before, origin)
    return findings


def _where_to_start(earlier: list[Checkpoint], since: int, first: int) -> Checkpoint | None:
    """Before the row's first step if possible, since a spike in the log may be any of its steps."""
    before_the_row = (each for each in earlier if since <= each.step < first)
    return next(before_the_row, earlier[0] if earlier else None)


def _compare(
    findings: Findings,
    folder: Folder,
    scratch: Folder,
    checkpoint: Checkpoint | None,
    first: int,
    logged: Mapping[str, Any] | None,
    origin: int,
) -> None:
    rows = [row for row in read_rows(scratch.local / METRICS) if "loss" in row]
    losses = {row["step"]: float(row["loss"]) for row in rows if row["split"] == "train"}
    shown = losses | {row["step"]: float(row["loss"]) for row in rows if row["split"] == "skipped"}
    findings.loss = shown.get(findings.step)
    findings.losses = {step: loss for step, loss in sorted(shown.items()) if step >= first}
    start = checkpoint.step if checkpoint else 0
    if not logged or not is_number(logged.get("loss")) or logged["step"] <= start:
        return
    previous, _ = training_rows_around(folder.local / METRICS, logged["step"])
    opens = (previous["step"] if previous else origin) + 1
    # Summed as the run did: from what the checkpoint had not written yet, one step after another.
    unwritten = checkpoint.manifest.log.window if checkpoint and opens <= start else {}
    total, steps = unwritten.get("loss", (0.0, 0))
    for step, loss in losses.items():
        if opens <= step <= logged["step"]:
            total, steps = total + loss, steps + 1
    findings.row = Row(opens, logged["step"], float(logged["loss"]), total / steps if steps else math.nan)
