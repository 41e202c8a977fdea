"""Merges the defaults, the file and the command line, in that order, into one checked `TrainConfig`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward import seeds
from onward.checkpoint.layout import CONFIG, require_run
from onward.errors import OnwardError
from onward.redaction import declare_named
from onward.storage.folder import open_folder, resolved
from onward.trainer.config.lookup import find_task, name_of
from onward.trainer.config.setting_types import keys_of, validated
from onward.trainer.config.settings import Settings
from onward.trainer.config.task_fields import (
    build_task,
    declare_secrets,
    settings_model,
    task_identity,
    task_values,
)
from onward.trainer.config.trees import (
    hidden_in,
    interpolated,
    merged,
    nested,
    parse_overrides,
    read_config,
    read_stored,
    with_secrets,
)
from onward.trainer.phases import length_of
from onward.trainer.task import Task, defaults_of

_LISTS = {"phases", "init", "models"}
_DEFAULTS = {"batch_size": 32}
# The user's value for either of a pair also clears a default for the other.
_ALTERNATIVES = ({"epochs", "steps"}, {"batch_size", "max_tokens"})
# A section's default name, and the task's defaults that still hold when the user names another kind.
_OF_ANY_KIND = {
    "optimizer": ("adamw", ("lr", "weight_decay", "clip", "groups")),
    "schedule": ("constant", ("warmup", "floor")),
}


@dataclass
class TrainConfig:
    """A task and the settings to train it with."""

    task: Task
    settings: Settings

    def __post_init__(self) -> None:
        declare_secrets(self.task)
        declare_named([task_values(self.task), self.settings.dump()])

    def require_secrets(self) -> None:
        if hidden := hidden_in({"task": task_values(self.task), **self.settings.dump()}):
            raise OnwardError(
                f"{hidden[0]} holds a secret, which the run folder does not store. Give the run's first "
                f"command again, or add {hidden[0]}=VALUE."
            )

    def config(self) -> dict[str, Any]:
        task = {"name": name_of(type(self.task)), **task_values(self.task)}
        values = {"task": task, **self.settings.dump(), "dir": resolved(self.settings.dir)}
        unit, length = length_of(self.settings.phases)
        if length and {key: values[key] for key in ("epochs", "steps") if values[key]} == {unit: length}:
            values[unit] = None  # so that it goes on following the phases
        return values

    def identity(self) -> dict[str, Any]:
        return {"task": type(self.task).__name__, **task_identity(self.task), **self.settings.identity()}


def config_from_command(what: str, overrides: Iterable[str]) -> TrainConfig:
    return config_from_name(what, parse_overrides(overrides), interpolate=True)


def config_from_name(what: str, overrides: Mapping[str, Any], interpolate: bool = False) -> TrainConfig:
    """Build the config of a YAML file, a recipe, `file.py:Class`, `module:Class` or a run folder."""
    path = Path(os.path.expanduser(what))
    if what.lower().endswith((".yaml", ".yml", ".json")) or (path.is_file() and path.suffix != ".py"):
        tree = read_config(path)
        return config_from_tree(
            interpolated(merged(tree, overrides)) if interpolate else merged(interpolated(tree), overrides)
        )
    if "://" in what or (path.is_dir() and (path / CONFIG).is_file()) or ("/" in what and ":" not in what):
        return config_from_tree(merged(stored_config(what), overrides))
    tree = merged({"task": {"name": what}}, overrides)
    return config_from_tree(interpolated(tree) if interpolate else tree)


def config_from_task(task: Task, values: Mapping[str, Any]) -> TrainConfig:
    settings = _settings(type(task), defaults_of(task), nested(values), [])
    _seed_set_up(settings.seed)
    return TrainConfig(task, settings)


def stored_config(location: str) -> dict[str, Any]:
    if location.endswith(".py"):
        find_task(location)  # which asks for the class
    folder = open_folder(location)
    require_run(folder)
    if (stored := read_stored(folder, CONFIG)) is None:
        raise OnwardError(f"{folder} has no {CONFIG}: a loop of your own made it. Run that script again.")
    return dict(with_secrets(stored)) | {"dir": location}


def config_from_tree(tree: dict[str, Any]) -> TrainConfig:
    values = tree.pop("task", None)
    if not isinstance(values, Mapping) or not isinstance(values.get("name"), str):
        raise OnwardError("The setting task.name is missing. Give a recipe, file.py:Class or module:Class.")
    task_class = find_task(values["name"])
    model = settings_model(task_class)
    task_keys = keys_of(model, "task.")
    own = task_class.defaults
    # The seed is needed to build the task, and its defaults may need the task.
    seed = _settings(task_class, {"steps": 0} if callable(own) else own, tree, task_keys).seed
    given = {key: value for key, value in values.items() if key != "name"}
    fields = validated(model, given, "task.", task_keys + keys_of(Settings))
    _seed_set_up(seed)
    task = build_task(task_class, fields)
    return TrainConfig(task, _settings(task_class, defaults_of(task), tree, task_keys))


def _seed_set_up(seed: int) -> None:
    seeds.set_now(seeds.Moment(0, 0))
    seeds.seed_globals(seed, "set-up")


def _settings(
    task: type[Task], own: Mapping[str, Any], given: Mapping[str, Any], task_keys: list[str]
) -> Settings:
    defaults = merged({"dir": f"runs/{task.__name__.lower()}", **_DEFAULTS}, own)
    for section, (usual, general) in _OF_ANY_KIND.items():
        suited, chosen = defaults.get(section, {}), given.get(section)
        usual = suited.get("name", usual)
        if isinstance(chosen, Mapping) and str(chosen.get("name", usual)).lower() != usual:
            defaults[section] = {key: value for key, value in suited.items() if key in general}
    for pair in _ALTERNATIVES:
        if any(given.get(key) is not None for key in pair):
            defaults = {key: value for key, value in defaults.items() if key not in pair}
    # A section with nothing under it is empty, not null.
    sections = {key.partition(".")[0] for key in keys_of(Settings) if "." in key}
    given = {key: value for key, value in given.items() if value is not None or key not in sections - _LISTS}
    if "models" in given:
        given["models"] = given["models"] or {}
        defaults = defaults if given["models"] else defaults | {"models": {}}
    values = merged(defaults, given)
    if isinstance(values["dir"], os.PathLike):
        values["dir"] = os.fspath(values["dir"])
    settings = validated(Settings, values, "", keys_of(Settings) + task_keys)
    unit, length = length_of(settings.phases)
    if length and all(given.get(key) is None for key in ("epochs", "steps")):
        settings = settings.model_copy(update={"epochs": None, "steps": None} | {unit: length})
    if settings.epochs is None and settings.steps is None:
        raise OnwardError("The run has no length. Set epochs or steps.")
    return settings
