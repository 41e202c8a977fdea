"""Reads the JSON map that joins labels into coarser classes: {"joy": ["joy", "love"], ...}."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onward import OnwardError
from onward.recipes.common.tables.files import read_lines

_FORMAT = 'task.groups should be JSON like {"positive": ["joy", "love"], "negative": ["anger"]}.'


def read_groups(
    path: Path, encoding: str, labels: list[str], label_id: Callable[[Any], int]
) -> dict[str, list[int]]:
    """Each class with the ids of its labels: the file's groups, then each label that is in none of them."""
    groups: dict[str, list[int]] = {}
    home: dict[int, str] = {}
    for name, members in _read(path, encoding).items():
        if not name.strip() or not isinstance(members, list) or not members:
            raise OnwardError(f"{path}: the group {name!r} needs a name and a list of labels. {_FORMAT}")
        groups[name] = [label_id(member) for member in members]
        for label in groups[name]:
            if home.setdefault(label, name) != name:
                raise OnwardError(
                    f"{path}: {labels[label]!r} is in both {home[label]!r} and {name!r}. Remove it from one."
                )
    apart = {name: [label] for label, name in enumerate(labels) if label not in home}
    if clash := next((name for name in apart if name in groups), None):
        raise OnwardError(
            f"{path}: the group {clash!r} has the name of a label that is in no group. "
            "Add that label to a group, or rename the group."
        )
    return groups | apart


def _read(path: Path, encoding: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, uses in Counter(name for name, _ in pairs).items():
            if uses > 1:
                raise OnwardError(f"{path}: the group {name!r} is there {uses} times. Join the lists.")
        return dict(pairs)

    try:
        groups = json.loads("".join(read_lines(path, encoding)), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise OnwardError(f"{path}, line {error.lineno}: {error.msg}. {_FORMAT}") from error
    except (ValueError, RecursionError) as error:
        raise OnwardError(
            f"{path} is nested too deeply or has a number too long to read. {_FORMAT}"
        ) from error
    if not isinstance(groups, dict) or not groups:
        raise OnwardError(f"{path} holds no groups. {_FORMAT}")
    return groups
