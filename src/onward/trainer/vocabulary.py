"""Lets a task say which weights have a row for each token or class, and what the rows stand for."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

ReadFile = Callable[[str], bytes | None]
"""Gives one of the files that `Task.export` wrote, by its name, or None if there is no such file."""
ReadNames = Callable[[ReadFile], Sequence[str] | None]


class Vocabulary(NamedTuple):
    """A list of tokens or classes, and the parts of a model that have a row for each."""

    noun: str
    """What the ids stand for, in the plural: "tokens", "classes"."""
    parts: Sequence[nn.Module | Tensor | None]
    """The modules and tensors whose values depend on the ids."""
    names: ReadNames
    """Finds the names in the order of their ids, or None where the files do not tell."""
    cure: str = ""
    """A sentence on how a new run can take over the source's ids, if it can."""


def json_list(file: str, key: str) -> ReadNames:
    """Return a reader of names that are the list `key` in a JSON file."""
    return lambda read: json.loads(content)[key] if (content := read(file)) else None
