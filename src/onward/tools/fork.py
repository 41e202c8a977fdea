"""Makes a new run folder that stands where another stood at one of its checkpoints. It trains nothing."""

import json
import shlex
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from onward.checkpoint.identity import as_event, as_stored, changes_between, table
from onward.checkpoint.layout import (
    ASSETS,
    CONFIG,
    FORKING,
    RUN_FILE,
    SAMPLES,
    contents,
    read_run_file,
    require_run,
)
from onward.checkpoint.manifest import ForkMark
from onward.checkpoint.reading import Checkpoint, pick, readable, saved_steps
from onward.errors import OnwardError
from onward.inference.opening import damage_explained
from onward.inference.staging import staged, writing
from onward.inference.trained import files_under
from onward.inference.trust import require_code_outside
from onward.metrics.events import event_line
from onward.metrics.history import Event, changes_in, config_at, events_of, origin_of
from onward.metrics.jsonl import EVENTS, METRICS, to_line
from onward.metrics.progress import say
from onward.storage.folder import CHECKPOINTS, PARTIAL, Folder, open_folder
from onward.storage.lease import LEASE
from onward.storage.lock import Lock
from onward.tools.copying import Cleared, copy_checkpoint, copy_file, while_kept
from onward.trainer.config.train_config import TrainConfig, config_from_tree, stored_config
from onward.trainer.config.trees import merged, to_yaml
from onward.trainer.optim.skips import Skips
from onward.trainer.unused import newly_chosen, refuse_unused, unused_by_settings, unused_by_task

_NOT_INHERITED = ("id", "length", "command")  # of run.json
_BUILD_THE_FIRST_WEIGHTS = {"seed", "init", "task"}
_RETRIES = 3


class _Plan(NamedTuple):
    """The checkpoint that a fork starts from, its config, and its identity before and after the overrides."""

    checkpoint: Checkpoint | None
    """None for the very start."""
    train_config: TrainConfig | None = None
    was: Mapping[str, Any] = {}
    now: Mapping[str, Any] = {}


def fork_run(location: str, new: str, which: str | None, overrides: Mapping[str, Any]) -> str:
    """Fork a run into the folder `new`, and return a message for the user."""
    for _ in range(_RETRIES):
        with suppress(Cleared):
            return _fork(location, new, which, overrides)
    return _fork(location, new, which, overrides)


def _fork(location: str, new: str, which: str | None, overrides: Mapping[str, Any]) -> str:
    source, target = open_folder(location), open_folder(new)
    require_run(source)
    _require_room(source, target)
    source.fetch_logs()
    events, is_own_loop = events_of(source), source.size(CONFIG) is None
    if is_own_loop and overrides:
        raise OnwardError(
            f"A loop of your own made {source}, so it has no settings. Fork it without any, change your "
            "script, and give its Run accept_changes=True."
        )
    if "dir" in overrides:
        raise OnwardError(f"The fork's folder is {target}. Leave dir= out.")

    with damage_explained(source):
        checkpoint, train_config, was, now = (
            _Plan(pick(source, which or "last", "all"))
            if is_own_loop
            else _plan(source, new, which, overrides, events)
        )
        step, changes = checkpoint.step if checkpoint else 0, changes_between(was, now)
        named = checkpoint.manifest.needed_steps if checkpoint else set()
        # What was the best then may have been beaten, and cleared, since.
        kept = [Checkpoint(source, at) for at in saved_steps(source) if at in named and at != step]
        for each in [*kept, checkpoint] if checkpoint else ():
            with while_kept(each):
                each.verify()
        history = b"".join(to_line(event) for event in events if checkpoint and _is_inherited(event, step))
        origin = origin_of(events) if checkpoint else None
        history += event_line("fork", step, source=source.key, origin=origin, **as_event(changes, was, now))
        with writing(new), ExitStack() as held:
            held.callback(Lock(target, say).release)
            _begin(source, target)
            if train_config:
                target.write(CONFIG, [to_yaml(train_config.config()).encode()])
            target.write(EVENTS, [history])
            if checkpoint:
                _copy_history(source, target, checkpoint)
                _copy_checkpoints(target, checkpoint, kept, has_settings=bool(overrides or changes))
            target.remove(FORKING)

    changed = f", with these changes:\n{table(changes)}" if changes else "."
    anew = (
        "" if checkpoint else "\nIt builds its first weights anew, from the data and `init` as they then are."
    )
    left = _left_behind(events, step, changes) if train_config else ""
    cure = f"onward train {shlex.quote(new)}" if train_config else f"your script, with Run({new!r}, ...)"
    return f"{target} branches from {source} at step {step}{changed}{anew}{left}\nTrain it with: {cure}"


def _left_behind(events: list[Event], step: int, own_changes: Collection[str]) -> str:
    later = {key for event in changes_in(events) if event["step"] > step for key in event["changes"]}
    if not (left := sorted(later - {*own_changes, "skip_steps"})):
        return ""
    files = " Name the files of that time, if they were others." if "data" in left else ""
    return f"\nIt leaves out what its source changed after that step: {', '.join(left)}.{files}"


def _plan(
    source: Folder, new: str, which: str | None, overrides: Mapping[str, Any], events: list[Event]
) -> _Plan:
    config = stored_config(source.location) | {"dir": new}
    require_code_outside(source, config, overrides)
    skipped = config.get("skip_steps") or []
    skipping = config_from_tree(merged(config, overrides)).settings.skip_steps
    first_skip = Skips(skipping).first_beyond(Skips(skipped))
    # Keep the source's skips, which an override would otherwise replace.
    if overrides.get("skip_steps", skipped):
        overrides = {**overrides, "skip_steps": list(dict.fromkeys([*skipped, *skipping]))}
    checkpoint: Checkpoint | None
    if which is None and first_skip:
        checkpoint = next((each for each in readable(source) if each.step < first_skip), None)
    else:  # step 0 need not be kept, since it follows from the settings
        checkpoint = (
            None if which == "0" and 0 not in saved_steps(source) else pick(source, which or "last", "all")
        )
    step = checkpoint.step if checkpoint else 0
    if first_skip and first_skip <= step:
        raise OnwardError(
            f"skip_steps has {first_skip}, which checkpoint {step} has already learnt from. "
            "Leave --checkpoint out, and the newest one before that step is taken."
        )
    if step <= origin_of(events) and overrides.keys() & _BUILD_THE_FIRST_WEIGHTS:
        checkpoint = None
    config = config_at(step, config, changes_in(events))
    require_code_outside(source, config, overrides)  # the events may name other code
    train_config = config_from_tree(merged(config, overrides))
    unused = list(unused_by_settings(train_config))
    with suppress(OnwardError, OSError):  # the task may need its data to tell, and a fork needs none
        unused += unused_by_task(train_config) if "task" in overrides else ()
    refuse_unused(newly_chosen(train_config, unused, config))
    # The task may be found only where the overrides say.
    name = {"task": {"name": train_config.config()["task"]["name"]}}
    before = config_from_tree(merged(config, name))
    return _Plan(checkpoint, train_config, as_stored(before.identity()), as_stored(train_config.identity()))


def _require_room(source: Folder, target: Folder) -> None:
    if Path(target.key).is_relative_to(source.key):
        raise OnwardError(f"{target} lies inside {source}, which a fork never changes. Choose another name.")
    if target.size("") is not None or (contents(target) and FORKING not in target.names()):
        raise OnwardError(
            f"{target} is there already. Nothing was written. Choose a new name, or if it is this fork, "
            f"go on with: onward train {shlex.quote(target.location)}"
        )


def _begin(source: Folder, target: Folder) -> None:
    """Mark the folder as an unfinished fork, and copy run.json and the assets.

    Until the marker goes, nothing trains here, and the same command starts the copy anew.
    """
    _require_room(source, target)
    target.write(FORKING, [])
    for name in (RUN_FILE, CONFIG, EVENTS, METRICS, ASSETS, SAMPLES, CHECKPOINTS):
        target.remove(name)
    for name in target.names():
        if name.endswith(PARTIAL) and not name.startswith(LEASE):
            target.remove(name)
    facts = {key: value for key, value in read_run_file(source).items() if key not in _NOT_INHERITED}
    target.write(RUN_FILE, [json.dumps(facts, indent=2).encode(), b"\n"])
    for name in files_under(source, ASSETS):
        copy_file(source, target, name)


def _is_inherited(event: Event, step: int) -> bool:
    if event.get("event") == "save":  # which tells a lost checkpoint from a new run
        return bool(event["step"] == step)
    return event.get("event") in ("change", "fork", "inexact") and event["step"] <= step


def _copy_history(source: Folder, target: Folder, checkpoint: Checkpoint) -> None:
    for name in files_under(source, SAMPLES):
        if (number := Path(name).stem.rpartition("-")[2]).isdecimal() and int(number) <= checkpoint.step:
            copy_file(source, target, name)
    with staged(target, METRICS) as copy, open(source.local / METRICS, "rb") as log:
        while (left := checkpoint.manifest.log.length - copy.tell()) and (
            chunk := log.read(min(left, 2**20))
        ):
            copy.write(chunk)


def _copy_checkpoints(
    target: Folder, checkpoint: Checkpoint, kept: list[Checkpoint], has_settings: bool
) -> None:
    mark = ForkMark(accepts_changes=has_settings or checkpoint.manifest.is_open_fork)
    manifest = checkpoint.manifest.model_copy(deep=True, update={"fork": mark})
    steps = {each.step for each in (*kept, checkpoint)}
    manifest.kept = {name: step for name, step in manifest.kept.items() if step in steps}
    was_made_longer = any(step > checkpoint.step for step in saved_steps(checkpoint.folder))
    if mark.accepts_changes or was_made_longer:
        manifest.progress.ended = manifest.progress.ended_for_good = False
    for each in kept:
        copy_checkpoint(each, target, each.manifest)
    copy_checkpoint(checkpoint, target, manifest)
