"""Refuses a setting that has no effect, since whoever gave it expects one.

Each rule yields settings by key, with the reason. A value that is a default, or that the run folder
already holds, is never refused: the user has not just chosen it, and a stored run must go on.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onward.checkpoint.layout import CONFIG
from onward.checkpoint.manifest import Progress
from onward.checkpoint.reading import readable, saved_steps
from onward.errors import OnwardError
from onward.storage.folder import open_folder
from onward.trainer.config.setting_types import flattened, validated
from onward.trainer.config.settings import ModelSettings, Settings
from onward.trainer.config.task_fields import default_values, setting_keys
from onward.trainer.config.train_config import TrainConfig
from onward.trainer.config.trees import children, merged, parse_config, read_stored, to_yaml
from onward.trainer.optim.schedules import READERS
from onward.trainer.phases import Phases
from onward.trainer.task import Task, defaults_of
from onward.trainer.train_state import TrainState

Unused = Iterator[tuple[str, str]]


def refuse_unused(unused: Iterable[tuple[str, str]]) -> None:
    if faults := [f"{key} has no effect: {reason}." for key, reason in dict(unused).items()]:
        raise OnwardError("\n".join([*faults, f"Leave {'them' if faults[1:] else 'it'} out."]))


def require_effect_in_training(train_config: TrainConfig, parts: TrainState, validates: bool) -> None:
    unused = [
        *unused_by_settings(train_config),
        *_unused_by_parts(train_config, parts, validates),
        *unused_by_task(train_config),
    ]
    if not (chosen := list(newly_chosen(train_config, unused, {}))) and parts.is_new:
        return
    folder = open_folder(train_config.settings.dir)
    try:
        stored = read_stored(folder, CONFIG)
    except (OSError, OnwardError):
        stored = None
    if stored is None and saved_steps(folder):  # there is no telling which settings are new
        return
    if stored and not parts.is_new and (newest := next(readable(folder), None)):
        chosen += _unused_on_resume(train_config.settings, stored, newest.manifest.progress)
    refuse_unused(newly_chosen(train_config, chosen, stored or {}))


def newly_chosen(
    train_config: TrainConfig, unused: Iterable[tuple[str, str]], stored: Mapping[str, Any]
) -> Unused:
    """Yield those of `unused` that are set neither to a default nor to what the `stored` config has."""
    if not (unused := list(unused)):
        return
    config, plain = train_config.config(), Settings(dir="-")
    try:
        suited = validated(Settings, merged(defaults_of(train_config.task), {"dir": "-"}), "", [])
    except OnwardError:  # the task's defaults are valid only together with the user's settings
        suited = train_config.settings
    usual = [
        {"task": default_values(train_config.task), **each.model_dump(mode="json")}
        for each in (plain, suited)
    ]
    for key, reason in unused:
        value = _at(config, key)
        is_usual = value in (None, [], {}) or any(value == _at(tree, key) for tree in (*usual, stored))
        if not is_usual and _as_read_back(value) != _at(stored, key):
            yield key, reason


def unused_by_settings(train_config: TrainConfig) -> Unused:
    """Yield the settings that other settings make unused. This needs no data."""
    settings = train_config.settings
    owners: dict[str, Settings | ModelSettings] = {
        f"models.{name}.": own for name, own in settings.models.items()
    }
    for prefix, owner in {"": settings, **owners}.items():
        inheritors = [owner] if prefix else [owner, *owners.values()]
        for key, names in READERS.items():
            value = getattr(owner.schedule, key)
            if not any(
                each.schedule.name in names and getattr(each.schedule, key) == value for each in inheritors
            ):
                yield f"{prefix}schedule.{key}", f"{prefix}schedule.name is {owner.schedule.name}"
        for number, rule in enumerate(owner.optimizer.groups):
            if rule.lr_scale is None and rule.weight_decay is None:
                yield f"{prefix}optimizer.groups.{number}", "it sets neither lr_scale nor weight_decay"
    if isinstance(best := settings.eval.best, dict) and settings.eval.mode != next(iter(best.values())):
        yield "eval.mode", "eval.best gives another direction"
    if settings.phases and all(phase.freeze is not None for phase in settings.phases):
        yield "freeze", "every phase has its own"
    if settings.phases and not settings.models and all(phase.lr is not None for phase in settings.phases):
        yield "optimizer.lr", "every phase has its own lr"
    if type(train_config.task).sample is Task.sample:
        for key in ("samples.every", "samples.at"):
            yield key, f"{type(train_config.task).__name__} has no sample()"


def unused_by_task(train_config: TrainConfig) -> Unused:
    """Yield the task's fields that it reports as unused in every phase."""
    phases, keys = Phases(train_config.settings.phases, train_config.task), setting_keys(train_config.task)
    found = [train_config.task.unused_fields()]
    for number, changes in enumerate(phases.changes):
        if changes:
            with phases.applying(number):
                found.append(own := train_config.task.unused_fields())
            for name in changes.keys() & own.keys() & found[0].keys():
                yield f"phases.{number}.{keys[name]}", own[name]
    for name, reason in found[0].items():
        if all(name in each for each in found):
            yield keys.get(name, name), reason


def _unused_by_parts(train_config: TrainConfig, parts: TrainState, validates: bool) -> Unused:
    settings = train_config.settings
    if not validates:
        keys = [f"eval.{key}" for key in ("every", "at", "best", "mode", "top")]
        for key in [*keys, *(f"models.{name}.best" for name in settings.models)]:
            yield key, "the task has no validation data"
    if all(parameter.requires_grad for parameter in parts.model.parameters()):
        yield "checkpoint.leave_out_frozen", "no parameter is frozen from the start"
    if all(group.name for group in parts.optimizer_groups):
        own = [flattened(model) for model in settings.dump()["models"].values()]
        has_phase_lr = any(phase.lr is not None for phase in settings.phases)  # which are relative to it
        for key in sorted(set.intersection(*map(set, own)) - {"best"}):
            if key != "optimizer.lr" or not has_phase_lr:
                yield key, "every model has its own, and no parameter is left over"
    # Another package's optimizer may read a group's weight_decay without having a default for it.
    optimizers = [group.optimizer for group in parts.optimizer_groups]
    if all(type(o).__module__.startswith("torch.") and "weight_decay" not in o.defaults for o in optimizers):
        for number in range(len(settings.optimizer.groups)):
            yield f"optimizer.groups.{number}.weight_decay", f"{settings.optimizer.name} has no weight decay"


def _unused_on_resume(settings: Settings, stored: Mapping[str, Any], reached: Progress) -> Unused:
    # Where the run had a source, another path may be the same one, moved.
    if not (stored.get("init") or settings.checkpoint.leave_out_frozen):
        yield "init", "the run has a checkpoint to go on from, so a warm start needs a new dir"
    if settings.steps is not None and settings.epochs is not None:
        if reached.epoch >= settings.epochs and reached.step < settings.steps:
            yield "steps", f"epochs={settings.epochs} has ended the run, and stays until you give epochs=null"
        if reached.step >= settings.steps and reached.epoch < settings.epochs:
            yield "epochs", f"steps={settings.steps} has ended the run, and stays until you give steps=null"


def _at(tree: Any, key: str) -> Any:
    for part in key.split("."):
        tree = children(tree).get(part)
    return tree


def _as_read_back(value: Any) -> Any:
    """Return a value as it would come out of config.yaml, where dotted keys are opened."""
    return parse_config(to_yaml({"value": value}), CONFIG)["value"]
