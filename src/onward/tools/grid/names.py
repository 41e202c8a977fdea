"""Names a point's folder by its settings, such as `optimizer.lr=0.001,seed=0`."""

import json
import re
from collections.abc import Mapping
from typing import Any

import xxhash

UNSWEPT = "default"
"""The name of the one point of a grid in which nothing is swept."""
_LONGEST_VALUE, _LONGEST_NAME = 40, 200


def point_name(settings: Mapping[str, Any]) -> str:
    """Return a name that does not depend on the keys' order, and that a shell, a path and a URL can hold."""
    name = ",".join(f"{_harmless(key)}={_value(settings[key])}" for key in sorted(settings))
    return _marked(name[:_LONGEST_NAME], name) if len(name) > _LONGEST_NAME else name or UNSWEPT


def keys_in(name: str) -> list[str]:
    return re.findall(r"(?:^|,)([\w.-]+)=", name)


def _value(value: Any) -> str:
    """Spell a number or a short word as it is. Other values get a hash, which also hides a file's suffix."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True).replace("e+", "e")
    if len(text) <= _LONGEST_VALUE and re.fullmatch(r"[\w-]+(\.[0-9][\w-]*)*", text, re.ASCII):
        return text
    return _marked(_harmless(text)[-_LONGEST_VALUE:].strip("._"), text)


def _harmless(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+|\.{2,}", "_", text)


def _marked(short: str, whole: str) -> str:
    return f"{short}-{xxhash.xxh32_hexdigest(whole.encode(errors='backslashreplace'))}".lstrip("-")
