"""Lists what has changed since the loop began, and tells state from what only looks like it."""

import inspect
import math
import re
from collections import deque
from collections.abc import Iterator
from enum import Enum
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from onward.checkpoint.discovery import nodes
from onward.checkpoint.discovery.graph import Graph, label_of
from onward.checkpoint.discovery.kinds import ATOMS, is_iterator, is_remade_freely, is_same, is_simulator
from onward.checkpoint.discovery.nodes import ABSENT, Node, Path, Scope, Slots
from onward.checkpoint.discovery.source import Source, is_set_from_progress
from onward.redaction import secrets_by_source, with_sources, without_own_secrets

_MOST_SPELLED = 16  # items of a container
Kind = Literal["slot", "contents", "epoch", "steady"]
"""The last two are variables that each epoch sets anew. A steady one is as it was at the first batch."""


class Change(NamedTuple):
    """A slot of `node` that holds something else now, or with no `key`, the contents of `node`."""

    kind: Kind
    node: Node
    key: Any = None

    @property
    def path(self) -> Path:
        return self.node.path if self.kind == "contents" else (*self.node.path, self.key)

    @property
    def label(self) -> str:
        return self.node.label if self.kind == "contents" else label_of(self.node, self.key)

    @property
    def value(self) -> Any:
        if self.kind == "contents" or not isinstance(self.node, Slots):
            return self.node.value
        return self.node.read().get(self.key, ABSENT)


class Changes:
    """Compares the objects and the variables with how they stood when the loop began."""

    def __init__(self, graph: Graph, ignored: list[str]) -> None:
        self._graph = graph
        self._ignored = ignored
        self.source = Source(graph.codes)
        everything = [*graph.roots.values(), *graph.nodes.values()]
        self._ranks = {id(node): rank for rank, node in enumerate(everything)}
        self._watched = [
            node for node in everything if type(node) is not Node and not isinstance(node, Scope)
        ]
        # Weights and moments are too large to copy at each epoch's start, so they need no look then.
        self._light = [node for node in self._watched if not self.is_heavy(node)]
        self._unseen = [node for node in self._watched if _is_in_simulator(node)]
        self.known: dict[tuple[Path, bool], tuple[Change, str | None]] = {}
        """What has been state once, with how it began. It stays state though it may change back."""
        self._at_first_batch: dict[Path, Any] = {}
        self.data: Any = None
        self.is_stream = False

    def is_heavy(self, node: Node) -> bool:
        return bool(node.unit) and (
            isinstance(node, nodes.Values) or not self._graph.is_in_named_module(node)
        )

    def note_first_batch(self) -> None:
        """Note the variables as the top of the epoch has left them, and what else that has changed."""
        with self._graph.stack(may_leave=False) as scopes:
            self.since_the_start(scopes, is_light=True)
            self._at_first_batch = {each.path: each.value for each in _of_the_epoch(scopes)}

    def take_new_settings(self) -> None:
        """Take the texts and the plain numbers that have just been set for first values, as in `on_start`."""
        for node in self._light:
            for key in node.changed_keys() if isinstance(node, Slots) else ():
                value = Change("slot", node, key).value
                if isinstance(value, ATOMS) and self._is_setting(value):
                    node.first[key] = value

    def forget_epoch(self) -> None:
        self._at_first_batch = {}

    def remember(self, change: Change, first: str | None) -> None:
        self.known.setdefault((change.path, change.kind == "contents"), (change, first))

    def first_of(self, change: Change) -> str | None:
        return self.known.get((change.path, change.kind == "contents"), (None, None))[1]

    def describe_first(self, change: Change) -> str | None:
        """Describe how it began in this start, as far as an edit to that would be undone by a restore."""
        node = change.node
        if change.kind == "contents":
            if isinstance(node.value, deque):
                return f"at most {node.value.maxlen}"
            return node.shape if isinstance(node, nodes.Values) else self._spelled(node.value, node.path[-1])
        first: Any = node.first.get(change.key)
        if isinstance(first, Tensor | np.ndarray):
            return nodes.shape_of(first)
        if type(first) in (int, float):
            return repr(first + 0.0) if abs(first) < 2**53 or abs(first) == math.inf else None
        return self._spelled(first, change.key)

    def since_the_start(self, scopes: list[Scope], is_light: bool) -> list[Change]:
        for node in [*scopes, *(self._light if is_light else self._watched)]:
            if node.has_changed():
                self._consider(Change("contents", node))
            elif isinstance(node, Slots):
                for key in node.changed_keys():
                    self._consider(Change("slot", node, key))
        for node in self._unseen:
            self._consider(Change("contents", node))
        changes = (
            change for change, _ in self.known.values() if not (is_light and self.is_heavy(change.node))
        )
        # Not in the order in which they first changed, which a restart does not know.
        return sorted(filter(self._counts, changes), key=lambda change: self._ranks.get(id(change.node), -1))

    def of_the_epoch(self, scopes: list[Scope]) -> list[Change]:
        """List the variables that are live now, but were not at the head of the loop over the epochs."""
        found = []
        for change in filter(self._counts, _of_the_epoch(scopes)):
            value = change.value
            if not is_same(value, self._at_first_batch.get(change.path, ABSENT)):
                found.append(change)
            elif not self._is_setting(value) or _is_worked_out(change):
                found.append(change._replace(kind="steady") if isinstance(value, ATOMS) else change)
        return [change for change in found if change.value is not self.data]

    def handed_on(self, scopes: list[Scope]) -> list[dict[str, Any]]:
        """Describe how the variables began that await a new value, as in `total = train_one_epoch(total)`."""
        dead = (Change("slot", each, name) for each in scopes for name in each.first if name not in each.live)
        firsts = ((change, self._spelled(change.node.first[change.key], change.key)) for change in dead)
        return [
            {"label": each.label, "path": list(each.path), "kind": "slot", "first": self.describe_first(each)}
            for each, spelled in firsts
            if spelled and not self.is_ignored(each.label)
        ]

    def is_cache(self, change: Change) -> bool:
        """Tell a table in the data set that fills as examples are read."""
        node = change.node
        is_table = isinstance(node.value, dict) or any(item is None for item in getattr(node, "items", ()))
        return change.kind == "contents" and is_table and self._is_in_data(node.parent)

    def is_ignored(self, label: str) -> bool:
        return any(re.search(rf"(^|\.){re.escape(name)}($|[.\[])", label) for name in self._ignored)

    def unseen_names(self) -> list[str]:
        """Name the objects that cannot be looked into."""
        hidden = (
            node for node in self._watched if isinstance(node, nodes.Hidden) and not callable(node.value)
        )
        return [
            node.label
            for node in hidden
            if type(node.value) is not object and not inspect.isdatadescriptor(node.value)
        ]

    def _spelled(self, first: Any, key: Any, depth: int = 2) -> str | None:
        """Spell what the code itself spells out. Other texts and items may differ at every start."""
        if isinstance(first, bool | Enum):
            return str(first)
        if type(first) is str:
            return repr(first) if self.source.is_literal(first) and not _is_secret(first, key) else None
        if type(first) in (int, float):
            return repr(first).removesuffix(".0") if self.source.is_literal(first) else None
        node = self._graph.nodes.get(id(first))
        if not (
            depth and node and isinstance(first, dict | list | tuple) and len(node.first) <= _MOST_SPELLED
        ):
            return None
        items = [self._spelled(item, name, depth - 1) for name, item in node.first.items()]
        return f"[{', '.join(map(str, items))}]" if items and all(items) else None

    def _consider(self, change: Change) -> None:
        if (change.path, change.kind == "contents") not in self.known and self._counts(change):
            self.remember(change, self.describe_first(change))

    def _counts(self, change: Change) -> bool:
        node, value = change.node, change.value
        if isinstance(node, Scope) and (change.key not in node.live or value is ABSENT):
            return False
        if self.is_stream and self._is_in_data(node) and not self._is_set_by_the_loop(change):
            # Reading changes it, and a stream's place is stored apart.
            return False
        is_new = change.kind != "contents" and id(value) not in self._graph.nodes
        if is_new and (self.source.is_clock_reading(change.key, value) or is_remade_freely(value)):
            return False
        return not (self._ignored and self.is_ignored(change.label))

    def _is_set_by_the_loop(self, change: Change) -> bool:
        """Tell an attribute of a stream that only other code, or one of its setters, assigns."""
        if change.kind != "slot" or change.key == "epoch":
            return False
        inside = takewhile(lambda each: each is not self.data, change.node.ancestors())
        own = {base.__qualname__ for each in (*inside, self.data) for base in type(each).__mro__}
        places = [code.co_qualname.rpartition(".") for code in self.source.codes_that_write(change.key)]
        later = [(owner, name) for owner, _, name in places if name not in ("__init__", "__post_init__")]
        is_setter = (owner not in own or name.startswith(("set_", "update")) for owner, name in later)
        return bool(later) and all(is_setter)

    def _is_in_data(self, node: Node | None) -> bool:
        return (
            self.data is not None and node is not None and any(each is self.data for each in node.ancestors())
        )

    def _is_setting(self, value: Any) -> bool:
        """Tell a steady value that the top of the epoch will set right again, unlike one from weights."""
        if type(value) not in (int, float):
            return isinstance(value, ATOMS) or id(value) in self._graph.nodes
        holders = (
            *self._graph.scopes(),
            *(node for node in self._light if isinstance(node, Slots) and not node.unit),
        )
        return self.source.is_literal(value) or any(
            value is each for node in holders for each in node.first.values()
        )


def _is_worked_out(change: Change) -> bool:
    """Tell a number that equals a setting only by chance, as after `first_step = run.step`."""
    place = change.node.place if isinstance(change.node, Scope) else None
    return (
        isinstance(change.value, int | float)
        and place is not None
        and is_set_from_progress(change.key, *place)
    )


def _is_secret(text: str, key: Any) -> bool:
    return without_own_secrets(with_sources(text, secrets_by_source()), str(key)) != text


def _of_the_epoch(scopes: list[Scope]) -> Iterator[Change]:
    for scope in scopes:
        names = sorted(name for name in scope.live if name in scope.value and name not in scope.first)
        yield from (Change("epoch", scope, name) for name in names if not name.startswith("__"))


def _is_in_simulator(node: Node) -> bool:
    """No change inside such an object can be seen, and a simulator is sure to have some."""
    is_closed = isinstance(node, nodes.Hidden) and not is_iterator(node.value) and not callable(node.value)
    return is_closed and type(node.value) is not object and any(map(is_simulator, node.ancestors()))
