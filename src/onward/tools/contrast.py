"""Finds what sets the runs of one folder apart: their settings and their best scores. It loads no torch."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from onward.checkpoint.layout import CONFIG
from onward.errors import OnwardError
from onward.redaction import redacted
from onward.storage.folder import Folder

Settings = dict[str, Any]
OF_ONE_START = ("dir", "time_limit", "requeue")
_LONGEST_SHOWN = 30


def stored_settings(folder: Folder) -> Settings:
    """Return a run's settings by dotted key. An own loop has none, and nor has a damaged config."""
    from onward.trainer.config.trees import read_stored  # slow to load, and a single run needs none

    try:
        tree = read_stored(folder, CONFIG) or {}
    except (OnwardError, OSError):
        return {}
    return {key: value for key, value in _leaves(redacted(tree), "") if key not in OF_ONE_START}


def differing(runs: list[Settings]) -> list[Settings]:
    """Keep the settings that have several values among the runs that have them."""
    values: dict[str, set[str]] = {}
    for settings in runs:
        for key, value in settings.items():
            values.setdefault(key, set()).add(repr(value))
    return [{key: value for key, value in settings.items() if len(values[key]) > 1} for settings in runs]


def best_score(best: Mapping[str, Any] | None, settings: Settings) -> dict[str, Any] | None:
    """Return the validation score that chose the best checkpoint, or all of them if that is not known."""
    scores = dict(best.get("valid", {})) if best else {}
    name = settings.get("eval.best")
    name = next(iter(name), None) if isinstance(name, list | dict) else name
    return {name: scores[name]} if isinstance(name, str) and name in scores else scores or None


def shown(settings: Settings, key: str) -> str:
    if key not in settings:
        return "-"
    text = value if isinstance(value := settings[key], str) else json.dumps(value, separators=(",", ":"))
    return text if len(text) <= _LONGEST_SHOWN else f"...{text[3 - _LONGEST_SHOWN :]}"


def _leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value):
            value = dict(enumerate(value)) if len(value) > 1 else value[0]  # phases.1.lr, init.from
        if isinstance(value, dict) and key != "eval.best":
            yield from _leaves(value, f"{key}.")
        else:
            yield key, value
