"""Replays a step of the user's own loop: runs their command on a copy of a checkpoint, up to the step."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from onward.checkpoint.layout import read_run_file
from onward.checkpoint.manifest import LogMark, Manifest, checksum
from onward.checkpoint.reading import Checkpoint, readable
from onward.errors import OnwardError
from onward.inference.opening import damage_explained
from onward.inference.staging import writing
from onward.metrics.history import Event, changes_in
from onward.metrics.jsonl import METRICS, read_rows
from onward.metrics.progress import printable
from onward.run.kill_plan import run_name, stand_in
from onward.run.replay_plan import OPENED, SEEN, ReplayPlan
from onward.storage.folder import Folder
from onward.storage.scratch import make_scratch
from onward.tools.copying import copy_checkpoint, while_kept
from onward.tools.drill.starts import Start, start
from onward.tools.log_search import offset_of, open_log, rows_at, training_rows_around
from onward.tools.replay.script_findings import Compared, ScriptFindings


def replay_script(folder: Folder, events: list[Event], step: int, command: Sequence[str]) -> ScriptFindings:
    if not command:
        raise OnwardError(
            f"A loop of your own made {folder}, so only your script can compute its steps. Give its command "
            f"after --:\n\n  {printable(_suggestion(folder, step))}"
        )
    checkpoints = list(readable(folder))
    checkpoint = next((each for each in checkpoints if each.step < step), None)
    # The first one from the step on is of the step's own loop.
    nearest = next((each for each in reversed(checkpoints) if each.step >= step), checkpoint)
    plan = ReplayPlan(
        run_name(folder.location),
        step,
        has_row=training_rows_around(folder.local / METRICS, step)[1] is not None,
        ends=[event["step"] for event in events if event["event"] == "finish"],
        processes=_processes(nearest.manifest, events, step) if nearest else None,
    )
    findings = ScriptFindings(step, checkpoint.step if checkpoint else None)
    directory = make_scratch(findings) / "start"
    scratch = Folder(str(stand_in(directory, plan.run)))
    if checkpoint:
        _copy(checkpoint, checkpoints, scratch)
    ended = start(command, directory, plan)
    seen = _seen(ended, plan, folder)
    findings.failure = ended.last_words if seen["raised_at"] else None

    rows = [row for row in read_rows(scratch.local / METRICS) if row["step"] >= step]
    findings.compared = _compare(folder, rows)
    findings.examples, findings.inexact = seen["examples"], seen["inexact"]
    findings.gradient_norms = {layer: float(norm) for layer, norm in seen["gradient_norms"].items()}
    findings.logged = seen["logged"]
    if nearest and not checkpoint:
        findings.inexact += _unlike_the_first_start(nearest.manifest, seen["identity"])
    if later := [
        change["step"] for change in changes_in(events) if change["step"] > (findings.checkpoint or 0)
    ]:
        findings.inexact.append(f"the run accepted changes at step {later[0]}, and a replay has one script")
    return findings


def _suggestion(folder: Folder, step: int) -> str:
    """Show the command in run.json. It is never run, since anyone may have written the folder."""
    stored = read_run_file(folder).get("command")
    words, place = (stored.get("words"), stored.get("in")) if isinstance(stored, dict) else (None, None)
    words = list(map(str, words)) if words and isinstance(words, list) else ["python", "train.py"]
    newest = next(readable(folder), None)
    if newest and newest.manifest.processes > 1:
        words = ["torchrun", "--nproc-per-node", str(newest.manifest.processes), *words[1:]]
    is_elsewhere = isinstance(place, str) and place != os.getcwd()
    location = run_name(folder.location) if is_elsewhere else folder.location
    line = shlex.join(["onward", "replay", location, "--step", str(step), "--", *words])
    return f"cd {shlex.quote(str(place))} && {line}" if is_elsewhere else line


def _processes(manifest: Manifest, events: list[Event], step: int) -> int | None:
    if not (manifest.needs_same_processes or manifest.differs_by_process):
        return None
    counts = [
        event.get("processes") for event in events if event["event"] == "start" and event["step"] < step
    ]
    return counts[-1] if counts and isinstance(counts[-1], int) else manifest.processes


def _copy(checkpoint: Checkpoint, checkpoints: list[Checkpoint], scratch: Folder) -> None:
    """Copy it with those that a resume from it reads. The log starts empty, but for its unwritten sums."""
    needed = {checkpoint.step, *checkpoint.manifest.needed_steps}
    copied = [each for each in checkpoints if each.step in needed]
    steps = {each.step for each in copied}
    with damage_explained(checkpoint.folder, "; move that one out of the folder"), writing(scratch.location):
        for each in copied:
            log = LogMark(checksum=checksum(b""), window=each.manifest.log.window)
            kept = {name: at for name, at in each.manifest.kept.items() if at in steps}
            with while_kept(each):
                each.verify()
                copy_checkpoint(each, scratch, each.manifest.model_copy(update={"log": log, "kept": kept}))


def _seen(ended: Start, plan: ReplayPlan, folder: Folder) -> Any:
    if (path := ended.directory / SEEN).exists():
        seen = json.loads(path.read_bytes())
        # An exception is a finding only where the run itself got no further.
        if not (seen["raised_at"] and training_rows_around(folder.local / METRICS, seen["raised_at"] + 1)[1]):
            return seen
    opened = list(dict.fromkeys(row["run"] for row in read_rows(ended.directory / OPENED)))
    if ended.status:
        raise OnwardError(
            f"The command failed with status {ended.status} before the replay of step {plan.step} was done. "
            f"Its Run was led to a scratch folder. It said:\n\n{ended.last_words}"
        )
    if plan.run in opened:
        raise OnwardError(f"The command ended before step {plan.step}. Give the one that trained the run.")
    raise OnwardError(
        f"The command made no Run on {plan.run}{', only on ' if opened else ''}{', '.join(opened)}. Give the "
        "command that trained it, in the same directory. If the run has moved, point the script at it."
    )


def _compare(folder: Folder, rows: list[dict[str, Any]]) -> list[Compared]:
    """Pair each value with the log's. One that only one side has, as after an edit, is left out."""
    compared = []
    with open_log(folder, METRICS) as log:
        for row in rows:
            step, split = row.pop("step"), row.pop("split")
            same = [each for each in rows_at(log, step, offset_of(log, step)) if each.get("split") == split]
            for name, value in row.items():
                pairs = [Compared(step, split, name, each[name], value) for each in same if name in each]
                compared += [pair for pair in pairs if pair.is_equal][:1] or pairs[:1]
    return compared


def _unlike_the_first_start(manifest: Manifest, identity: Mapping[str, Any]) -> list[str]:
    """Name what only a checkpoint would have brought back."""
    reasons = [
        f"{key} was {was}, and is {identity[key]} in the replay"
        for key in ("seed", "threads", "slices")
        if key in identity and (was := manifest.identity.get(key, identity[key])) != identity[key]
    ]
    if manifest.seed_origin and manifest.seed_origin.torch_seed is not None:
        reasons.append("the script sets no seed, so its first weights cannot be built again")
    return reasons
