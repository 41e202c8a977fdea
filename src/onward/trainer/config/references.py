"""Measures a config as it will be with its `${…}` filled in, without filling them in.

OmegaConf sets no limit, and thirty references that each double a text would make gigabytes.
"""

import re
from typing import Any

from onward.errors import OnwardError

MAX_REFERENCES = 1000

# Not after an odd number of backslashes. A key without its `end` is a form that cannot be followed.
_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*(?:oc\.env\s*:|(?P<key>[^${}:\\]*)(?P<end>\})?)")


def require_bounded(tree: dict[str, Any], max_values: int, max_characters: int) -> None:
    values = characters = references = 0
    pending: list[tuple[list[str], Any]] = [([], tree)]
    while pending:
        path, value = pending.pop()
        text = value if isinstance(value, str) else ""
        children, found = _children(value), list(_REFERENCE.finditer(text))
        values += len(children)
        characters += len(text)
        references += len(found)
        if values > max_values or characters > max_characters or references > MAX_REFERENCES:
            raise OnwardError(
                f"{'.'.join(path) or 'The config'}: with aliases and references filled in, the settings have "
                f"over {max_values} values, {max_characters >> 10} KB or {MAX_REFERENCES} references. "
                "Shorten them, and check that no ${…} leads back to itself."
            )
        if any(each["key"] is not None and not each["end"] for each in found):
            raise OnwardError(
                f"{'.'.join(path)}: write a reference as ${{other.key}} or ${{oc.env:NAME,default}}. "
                "For a plain ${, write \\${."
            )
        pending += [([*path, key], child) for key, child in children]
        pending += [_target(tree, path, each["key"]) for each in found if each["key"]]


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list):
        return [(str(number), item) for number, item in enumerate(value)]
    return list(value.items()) if isinstance(value, dict) else []


def _target(tree: dict[str, Any], origin: list[str], reference: str) -> tuple[list[str], Any]:
    """The path and value that a reference names, or else the text on the way there, which may lead on."""
    ups = len(reference) - len(reference.lstrip("."))  # ${.a} is a sibling, ${..a} one of the parent
    keys = [*(origin[:-ups] if ups else []), *re.findall(r"[^.\[\]\s]+", reference)]
    value: Any = tree
    for depth, key in enumerate(keys):
        if isinstance(value, str):
            return keys[:depth], value
        try:
            value = value[int(key) if isinstance(value, list) else key]
        except (LookupError, TypeError, ValueError):
            return keys, None  # OmegaConf will say what is missing
    return keys, value
