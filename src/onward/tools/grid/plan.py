"""Checks all the points of a grid, and finds the folder of each. Nothing is written."""

import gc
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from onward.checkpoint.identity import as_stored, changes_between, refusal
from onward.checkpoint.layout import CONFIG, explained, is_run, require_run_or_empty
from onward.distributed.launch import join
from onward.errors import OnwardError
from onward.metrics.progress import hushed, printable
from onward.redaction import redacted
from onward.run.kill_plan import drill_directory
from onward.storage.folder import Folder, open_folder
from onward.tools.contrast import OF_ONE_START
from onward.tools.grid.names import UNSWEPT, keys_in, point_name
from onward.tools.grid.points import Plan, Point
from onward.tools.status import status_of
from onward.trainer.config.setting_types import flattened
from onward.trainer.config.sweeps import Sweep
from onward.trainer.config.train_config import TrainConfig, config_from_command, config_from_name
from onward.trainer.config.trees import children, parse_config, parse_overrides, read_stored, to_yaml
from onward.trainer.train_state import newest_manifest
from onward.trainer.trainer import Trainer
from onward.trainer.unused import newly_chosen, refuse_unused, unused_by_settings

Tree = dict[str, Any]
_CHOSEN_AT_THE_FIRST_START = {"slices": None, "threads": None, "precision": "auto"}
_MISSING = object()


def config_of(point: Point) -> TrainConfig:
    overrides = parse_overrides(point.overrides) | {"dir": point.dir}
    return config_from_name(point.what, overrides, interpolate=True)


def plan_grid(what: str, sweep: Sweep, accept_changes: bool) -> Plan:
    """All processes must call this."""
    group = join()
    points, configs = [], []
    for overrides in sweep.points():
        given = dict(override.partition("=")[::2] for override in overrides)
        swept = {key: parse_overrides([f"value={given[key]}"])["value"] for key in sweep.keys}
        points.append(point := Point(what, overrides, swept))
        with _naming(point):
            config = config_from_command(what, overrides)
            config.require_secrets()
        configs.append(tree := _as_stored(config))
        # A number counts by its value, however it was spelt.
        swept |= {key: value for key in swept if type(value := _at(tree, key)) in (int, float, bool)}
    _require_distinct(points, configs)
    parent = config.settings.dir

    def look() -> tuple[list[Point], list[Tree]]:
        with explained(folder := open_folder(parent), "open"):
            return points, _find_folders(folder, points, configs)

    points, stored = group.on_rank_zero("the grid", look)
    for point, earlier in zip(points, stored, strict=True):
        with _naming(point):
            config = config_of(point)
            refuse_unused(newly_chosen(config, unused_by_settings(config), earlier))
        point.is_done &= not accept_changes and _has_settings(earlier, _as_stored(config))
    seconds = [_build(point, accept_changes) for point in _representatives(points)]
    return Plan(points, config.settings.requeue, max(seconds))


@contextmanager
def _naming(point: Point) -> Iterator[None]:
    """Say in an error which point it is about."""
    settings = ", ".join(f"{key}={value}" for key, value in redacted(point.swept).items())
    note = f"Nothing was trained{f'. The point is {printable(settings)}' if settings else ''}."
    try:
        yield
    except OnwardError as error:
        error.args = (f"{error}\n{note}",)
        raise
    except Exception as error:
        error.add_note(note)
        raise


def _as_stored(config: TrainConfig) -> Tree:
    return parse_config(to_yaml(config.config()), CONFIG)


def _require_distinct(points: list[Point], configs: list[Tree]) -> None:
    if len({config["dir"] for config in configs}) > 1:
        raise OnwardError("The points differ in `dir`. Give one dir=FOLDER, in which each gets a folder.")
    seen: dict[str, str] = {}
    for point, config in zip(points, configs, strict=True):
        if hidden := [key for key, value in point.swept.items() if redacted(value, key) != value]:
            raise OnwardError(
                f"{hidden[0]} holds a secret, which a folder's name would show. Give one value."
            )
        name = point_name(point.swept)
        if twin := seen.get(name) or seen.get(repr(config)):
            raise OnwardError(f"The points {twin} and {name} are the same. Give each value once.")
        seen[name] = seen[repr(config)] = name


def _find_folders(parent: Folder, points: list[Point], configs: list[Tree]) -> list[Tree]:
    """Give each point its folder and its progress. Return the configs that are stored there."""
    if parent.size("") is not None or is_run(parent):
        raise OnwardError(f"{parent} is a run or a file, and cannot hold a grid's runs. Give another dir.")
    names = [] if drill_directory() else [name for name in parent.names() if keys_in(name) or name == UNSWEPT]
    folders = {name: open_folder(parent.where(name)) for name in names}
    stored = {name: read_stored(folder, CONFIG) or {} for name, folder in folders.items() if is_run(folder)}
    # A key that was swept earlier still tells points apart, though this command gives it one value.
    earlier_keys = {key for name in stored for key in keys_in(name)}
    for point, config in zip(points, configs, strict=True):
        fixed = {key: value for key in earlier_keys if (value := _at(config, key)) is not _MISSING}
        point.name = point_name(fixed | point.swept)

    # A run that began before a key was swept lacks that key in its name.
    unclaimed = sorted(stored.keys() - {point.name for point in points})
    for point, config in zip(points, configs, strict=True):
        wanted = {key: _at(config, key) for key in earlier_keys | point.swept.keys()}
        if point.name not in stored and all(wanted[key] is not _MISSING for key in point.swept):
            alike = (name for name in unclaimed if all(_at(stored[name], k) == v for k, v in wanted.items()))
            if name := next(alike, None):
                unclaimed.remove(name)
                point.name = name
        point.dir = parent.where(point.name)
        if point.name in folders:
            require_run_or_empty(folders[point.name])
        if point.name in stored:
            status = status_of(folders[point.name])
            point.step, point.is_done = status["step"], status["state"] == "finished"
    return [stored.get(point.name, {}) for point in points]


def _at(tree: Any, key: str) -> Any:
    for part in key.split("."):
        if isinstance(tree, list) and len(tree) == 1 and part != "0":  # as in init.from
            (tree,) = tree
        tree = children(tree).get(part, _MISSING)
    return tree


def _has_settings(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    was, now = flattened(stored), flattened(wanted)
    ignored = [key for key, open_value in _CHOSEN_AT_THE_FIRST_START.items() if now[key] == open_value]
    ignored += ["device", "workers"]  # which mean nothing to a finished run
    return all(repr(was.get(key)) == repr(now.get(key)) for key in {*was, *now} - {*OF_ONE_START, *ignored})


def _representatives(points: list[Point]) -> list[Point]:
    """Choose the points to build: one that has begun, and then few that have each untried value among them.

    The trainer's own numbers count as one value, since their types have checked them.
    """

    def values(point: Point) -> set[str]:
        return {
            key if type(value) in (int, float) and not key.startswith("task.") else f"{key}={value}"
            for key, value in point.swept.items()
        }

    begun = [point for point in points if point.step is not None]
    chosen = begun[:1] or points[:1]
    untried = set().union(*map(values, points)).difference(*map(values, begun + chosen))
    while untried:
        chosen.append(max(points, key=lambda point: len(values(point) & untried)))
        untried -= values(chosen[-1])
    return chosen


def _build(point: Point, accept_changes: bool) -> float:
    """Build the data and the model, which finds a missing file or changed data. Return the seconds taken."""
    began = time.monotonic()
    with _naming(point), hushed():
        trainer = Trainer(config_of(point))
    if point.step is not None and not accept_changes:
        now, manifest = (
            trainer.identity(),
            join().on_rank_zero("the grid", lambda: newest_manifest(point.dir)),
        )
        if manifest and (changes := changes_between(manifest.identity, as_stored(now))):
            hint = "\nTo add points to the grid instead, list the old value and the new, as in seed=0,1."
            raise refusal(point.dir, manifest.step, changes, hint)
    del trainer
    gc.collect()  # or the next model would lie beside this one
    return time.monotonic() - began
