"""Lists the settings that each use of a trained model reads, and refuses overrides of any other."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from onward.trainer.config.setting_types import flattened
from onward.trainer.config.task_fields import task_paths
from onward.trainer.config.train_config import TrainConfig
from onward.trainer.unused import Unused, newly_chosen, refuse_unused, unused_by_task

_CUT_BATCHES = ("batch_size", "max_tokens", "slices")
BUILDING = ("task", "seed", "threads")
PREDICTING = (*BUILDING, *_CUT_BATCHES, "eval.batch_size", "precision", "deterministic", "device", "workers")
SCORING = (*PREDICTING, "compile")


def require_effect_in_use(
    train_config: TrainConfig,
    stored: Mapping[str, Any],
    overrides: Mapping[str, Any],
    read: Collection[str],
    split: str | None,
) -> None:
    """Refuse overrides that would have no effect.

    `read` are the keys and sections that the command reads, and `split` is the one that it scores.
    """
    given = flattened(overrides)
    unused = [*_unread(train_config, given, read)]
    if any(key.startswith("task.") and key != "task.name" for key in given):
        idle = [*unused_by_task(train_config), *_other_splits(train_config, stored, split)]
        unused += newly_chosen(train_config, [each for each in idle if keys_under(each[:1], given)], stored)
    refuse_unused(unused)


def keys_under(sections: Collection[str], given: Mapping[str, Any]) -> list[str]:
    return [key for key in given if any(f"{key}.".startswith(f"{section}.") for section in sections)]


def _unread(train_config: TrainConfig, given: Mapping[str, Any], read: Collection[str]) -> Unused:
    settings = train_config.settings
    for key in given:
        if key == "device" and key not in read:
            if settings.device != "cpu":
                yield key, "the model is loaded on the CPU, and .to() moves it"
        elif key not in keys_under(read, given):
            yield key, "the model is already trained, and this use of it does not read the setting"
        elif key in _CUT_BATCHES and settings.eval.batch_size:
            yield key, f"eval.batch_size is {settings.eval.batch_size}, and decides the batches here"


def _other_splits(train_config: TrainConfig, stored: Mapping[str, Any], split: str | None) -> Unused:
    """Yield the files of the splits that are not scored.

    One whose old file is gone is left out, since the task may need to know where it has moved.
    """
    for other in ("valid", "test") if split else ():
        was = stored["task"].get(other) if isinstance(stored.get("task"), Mapping) else None
        paths = was if isinstance(was, list) else [was] * bool(was)
        if (
            other != split
            and f"task.{other}" in task_paths(train_config.task)
            and all(map(os.path.exists, map(str, paths)))
        ):
            yield f"task.{other}", f"the {split} split is being scored, and only --split {other} reads it"
