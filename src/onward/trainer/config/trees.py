"""Parses YAML files and `key=value` into one tree of values, which the settings' types then check.

YAML 1.1 would read `010` as 8, `3:50:00` as 13800, `1.10` as 1.1 and `no` as false. Here a word stays
text unless nothing is lost by converting it, and the setting's own type decides the rest.
"""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from onward.errors import OnwardError
from onward.redaction import PLACEHOLDER, redacted, refilled
from onward.storage.folder import Folder

MAX_BYTES = 2**18
MAX_VALUES = 20_000
MAX_DEPTH = 20
_WORDS: dict[str, Any] = {"": None, "~": None, "null": None, "true": True, "false": False}
_WORDS |= {".nan": math.nan, ".inf": math.inf, "-.inf": -math.inf}  # as `to_yaml` writes them
MAX_REFERENCES = 1000

# Not after an odd number of backslashes. A key without its `end` is a form that cannot be followed.
_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*(?:oc\.env\s*:|(?P<key>[^${}:\\]*)(?P<end>\})?)")


def read_config(path: Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OnwardError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise OnwardError(f"{path} is over {MAX_BYTES >> 10} KB, too large for a config. Is it a data file?")
    try:
        text = re.sub(rb"\r\n?", b"\n", content).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise OnwardError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    return parse_config(text, str(path))


def read_stored(folder: Folder, name: str) -> dict[str, Any] | None:
    """Read the config that a run or an export stores under `name`. Return None if there is none."""
    if folder.size(name) is None:
        return None
    return parse_config(folder.read(name).decode(errors="replace"), folder.where(name))


def parse_config(text: str, source: str) -> dict[str, Any]:
    # Text copied from a web page has these, and YAML takes them for letters.
    if hidden := re.search(r"(?m)^ *([\w.]+: *)?[\xa0\u202f\u3000]", text):
        line = text.count("\n", 0, hidden.end()) + 1
        raise OnwardError(f"{source}, line {line}: it holds a no-break space. Type a plain space instead.")
    tree = _parse_yaml(text, source)
    if not isinstance(tree, dict):
        raise OnwardError(f"{source} holds no `key: value` lines. `onward init RECIPE` prints a config.")
    return nested(tree)


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (equals and key and text):
            example = f"{key.lstrip('-') or 'key'}=VALUE"
            raise OnwardError(
                f"{override!r} is not a setting. Write {example}, with no spaces; null clears one."
            )
        is_yaml = text[0] in "[{'\""
        tree = merged(tree, nested({key: _parse_yaml(text, override) if is_yaml else _scalar(text)}))
    return tree


def nested(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Open up dotted keys. `task: NAME` is short for `task.name: NAME`."""
    opened: dict[str, Any] = {}
    for key, value in tree.items():
        path = "task.name" if key == "task" and isinstance(value, str) else key
        for part in reversed(path.split(".", MAX_DEPTH)):
            value = {part: value}
        opened = merged(opened, value)
    return opened


def children(node: Any) -> dict[str, Any]:
    """Return a mapping's entries, a list's items by their numbers, or nothing for any other value."""
    if isinstance(node, list):
        return {str(number): item for number, item in enumerate(node)}
    return dict(node) if isinstance(node, Mapping) else {}


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    return {**base, **{key: _merged_value(key, base.get(key), value) for key, value in over.items()}}


def _merged_value(key: str, old: Any, new: Any) -> Any:
    if not isinstance(new, Mapping):
        return new
    # `init.skip=…` also reaches a lone source that was written as text or as a list of one.
    if key == "init" and isinstance(old, str):
        old = {"from": old}
    elif key == "init" and isinstance(old, list) and len(old) == 1 and "0" not in new:
        old = old[0]

    if isinstance(old, list):
        entries = children(old)
        return list(merged(entries, new).values()) if new.keys() <= entries.keys() else new
    # `best` is replaced whole, since the order of its scores counts.
    return merged(old, new) if isinstance(old, Mapping) and key != "best" else new


def interpolated(tree: dict[str, Any]) -> dict[str, Any]:
    """Fill in `${other.key}` and `${oc.env:NAME,default}`."""
    _require_bounded(tree)
    try:
        filled: Any = OmegaConf.to_container(OmegaConf.create(tree), resolve=True)
    except RecursionError:
        raise OnwardError("A ${…} in the settings is nested too deeply. Flatten it.") from None
    except OmegaConfBaseException as error:
        key, reason = getattr(error, "full_key", None) or "A setting", str(error).partition("\n")[0]
        raise OnwardError(f"{key}: {reason}. For a plain ${{, write \\${{.") from None
    return dict(filled)


def to_yaml(tree: Mapping[str, Any]) -> str:
    return yaml.dump(redacted(tree, names_sources=True), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def with_secrets(tree: Any) -> Any:
    """Refill the settings that were wholly an environment variable's secret.

    Never a part of one: a stranger's run folder could then have a secret sent to any address.
    """
    if isinstance(tree, dict):
        return {key: with_secrets(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return list(map(with_secrets, tree))
    return refilled(tree) if isinstance(tree, str) and PLACEHOLDER.fullmatch(tree) else tree


def hidden_in(tree: Any, key: str = "") -> list[str]:
    """List the settings that hold the placeholder of a secret."""
    if isinstance(tree, str):
        return [key] if PLACEHOLDER.search(tree) else []
    entries = children(tree).items()
    return [found for name, value in entries for found in hidden_in(value, f"{key}.{name}".lstrip("."))]


class _Dumper(yaml.SafeDumper):
    """Writes YAML, quoting any text that `_scalar` would read back as another type."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None if isinstance(_scalar(data), str) else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def _parse_yaml(text: str, source: str) -> Any:
    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        place = f"{source}, line {mark.line + 1}" if mark else source
        reason = problem or str(error).partition("\n")[0]
        cure = "Indent with spaces, and quote text that holds any of :*[]{}#."
        if mark and text.startswith("```", mark.index):
            cure = "Remove the lines of backticks, which are Markdown's."
        raise OnwardError(f"{place}: not valid YAML ({reason}). {cure}") from None
    except RecursionError:
        raise OnwardError(f"{source} is nested over {MAX_DEPTH} levels deep. Flatten it.") from None
    budget = iter(range(MAX_VALUES))  # aliases can make a small file stand for a huge tree

    def value_of(node: yaml.Node, depth: int) -> Any:
        if depth > MAX_DEPTH or next(budget, None) is None:
            raise OnwardError(f"{source} has over {MAX_VALUES} values or {MAX_DEPTH} levels. Shorten it.")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, depth + 1) for item in node.value]
        mapping = {}
        for key, item in node.value:
            if not isinstance(key.value, str) or key.value in mapping:
                fault = f"{key.value} is given twice" if isinstance(key.value, str) else "a key is not a word"
                raise OnwardError(f"{source}, line {key.start_mark.line + 1}: {fault}. Remove it.")
            mapping[key.value] = value_of(item, depth + 1)
        return mapping

    return root and value_of(root, 0)


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"0|-?[1-9][0-9]{0,99}", text):
        return int(text)
    if re.fullmatch(r"-?(0|[1-9][0-9]*)(\.0|\.[0-9]*[1-9]|(\.[0-9]*)?[eE][-+]?[0-9]{1,2})", text):
        return float(text)
    return text


def _require_bounded(tree: dict[str, Any]) -> None:
    """Refuse a config that would be too large with its `${…}` filled in, without filling them in.

    OmegaConf sets no limit, and thirty references that each double a text would make gigabytes.
    """
    values = characters = references = 0
    pending: list[tuple[list[str], Any]] = [([], tree)]
    while pending:
        path, value = pending.pop()
        text = value if isinstance(value, str) else ""
        entries, found = children(value), list(_REFERENCE.finditer(text))
        values += len(entries)
        characters += len(text)
        references += len(found)
        if values > MAX_VALUES or characters > MAX_BYTES or references > MAX_REFERENCES:
            raise OnwardError(
                f"{'.'.join(path) or 'The config'}: with aliases and references filled in, the settings have "
                f"over {MAX_VALUES} values, {MAX_BYTES >> 10} KB or {MAX_REFERENCES} references. "
                "Shorten them, and check that no ${…} leads back to itself."
            )
        if any(each["key"] is not None and not each["end"] for each in found):
            raise OnwardError(
                f"{'.'.join(path)}: write a reference as ${{other.key}} or ${{oc.env:NAME,default}}. "
                "For a plain ${, write \\${."
            )
        pending += [([*path, key], child) for key, child in entries.items()]
        pending += [_target(tree, path, each["key"]) for each in found if each["key"]]


def _target(tree: dict[str, Any], origin: list[str], reference: str) -> tuple[list[str], Any]:
    """Return the path and value that a reference names, or a text on the way, which may refer further."""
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
