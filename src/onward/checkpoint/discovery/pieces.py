"""Turns changes into the pieces that a checkpoint holds, and says why any cannot be held."""

from collections.abc import Collection
from itertools import groupby
from typing import Any, NamedTuple

from onward.checkpoint.discovery import nodes
from onward.checkpoint.discovery.changes import Change, Changes
from onward.checkpoint.discovery.codec import FoundEncoder, TooLarge
from onward.checkpoint.discovery.graph import Graph
from onward.checkpoint.discovery.kinds import is_iterator, is_remade_freely, is_simulator
from onward.checkpoint.discovery.nodes import ABSENT, Scope
from onward.checkpoint.users_code import is_users_module

Piece = dict[str, Any]
_GIVE_IT = "Give it state_dict() and load_state_dict(), and give it to Run."


class Limit(NamedTuple):
    """The most that one variable, attribute, module or optimizer may take."""

    bytes: int
    items: int


class Lost(NamedTuple):
    """State that a restart does not get back."""

    name: str
    line: str | None
    fault: str
    cure: str
    is_sure: bool
    """False for what a script has let go of, or is likely to make again by itself, as on first use."""

    def __str__(self) -> str:
        return f"`{self.name}`{f' ({self.line})' if self.line else ''} {self.fault}"


class _Unstorable(Exception):
    """Holds the value that is the cause."""


class PieceWriter:
    """Encodes changes. Those of a module or an optimizer that nobody named stand or fall together."""

    def __init__(self, graph: Graph, changes: Changes, encoder: FoundEncoder, limit: Limit) -> None:
        self._graph = graph
        self._changes = changes
        self._encoder = encoder
        self._limit = limit
        self.pieces: list[Piece] = []
        self.lost: list[Lost] = []
        self.too_large: set[str] = set()

    def write(self, changes: list[Change], known_too_large: Collection[str]) -> None:
        order = {name: number for number, name in enumerate(dict.fromkeys(map(self.name_of, changes)))}
        unfinished: list[nodes.Node] = []
        written: list[tuple[Change, Piece]] = []
        for name, group in groupby(sorted(changes, key=lambda c: order[self.name_of(c)]), self.name_of):
            members, encoder = list(group), self._encoder
            encoder.most_bytes, encoder.most_items = (
                encoder.bytes + self._limit.bytes,
                encoder.items + self._limit.items,
            )
            try:
                with encoder.undone_on(TooLarge):
                    if name in known_too_large:
                        raise TooLarge
                    encoded = [(change, self._piece(change, name, unfinished)) for change in members]
                written += [(change, piece) for change, piece in encoded if piece]
            except TooLarge:
                self.too_large.add(name)
                cure = "Give it to Run, or keep it in run.state."
                self._lose(members[0], name, "is too large to store unless it is named", cure)
        self.pieces = [piece for change, piece in written if not _goes_with(change, unfinished)]

    def name_of(self, change: Change) -> str:
        unit = change.node.unit
        return unit.label if unit and not self._graph.is_in_named_module(change.node) else change.label

    def _piece(self, change: Change, name: str, unfinished: list[nodes.Node]) -> Piece | None:
        if self._changes.is_cache(change):
            cure = "That is harmless if it holds what would be read again anyway."
            self._lose(change, change.label, "looks like a cache, and is not stored", cure)
            return None
        before = self._encoder.bytes
        try:
            with self._encoder.undone_on(_Unstorable):
                value = self._encode(change)
        except _Unstorable as error:
            self._explain(change, error.args[0])
            unfinished += [change.node] if change.kind == "slot" else []
            return None
        piece: Piece = {"name": name, "label": change.label, "path": list(change.path), "kind": change.kind}
        piece |= {"first": self._changes.first_of(change), "bytes": self._encoder.bytes - before}
        piece |= {"heavy": True} if self._changes.is_heavy(change.node) else {}
        return piece if value is ABSENT else piece | {"value": value}

    def _encode(self, change: Change) -> Any:
        encoder, value = self._encoder, change.value
        if isinstance(change.node, nodes.Hidden):
            raise _Unstorable(value)
        if value is ABSENT:
            return ABSENT
        encoder.unstored.clear()
        encode = encoder.contents if change.kind == "contents" else encoder.encode
        encoded = encode(value, (change.label,))
        for unstored in (each for each in encoder.unstored if not is_remade_freely(each)):
            # The top of the epoch makes its own variables again, but not how far they have got.
            if change.kind != "epoch" or unstored is value or is_iterator(unstored):
                raise _Unstorable(unstored)
        return encoded

    def _explain(self, change: Change, cause: Any) -> None:
        kind = type(cause).__name__
        holds = "is" if cause is change.value else "holds"
        if is_iterator(cause):
            cure = "Take its items by index instead, for example by run.step."
            self._lose(
                change, change.label, f"{holds} an iterator ({kind}), whose place cannot be stored", cure
            )
            return
        first = change.node.first.get(change.key)
        is_first_use = change.kind == "slot" and not isinstance(change.node, Scope) and first is None
        is_remade = change.kind == "epoch" or is_first_use or (callable(cause) and cause is change.value)
        is_sure = is_simulator(cause) or not is_remade
        self._lose(change, change.label, f"{holds} a {kind}, which cannot be stored", _GIVE_IT, is_sure)

    def _lose(self, change: Change, name: str, fault: str, cure: str, is_sure: bool = True) -> None:
        names = change.path[1:] if isinstance(self._graph.roots[str(change.path[0])], Scope) else ()
        line = self._changes.source.line_of(
            [*(names[:1] if names[:1] != ("self",) else ()), *change.path[::-1]]
        )
        self.lost.append(Lost(name, line, fault, cure, is_sure and not change.node.is_displaced()))


def _goes_with(change: Change, unfinished: list[nodes.Node]) -> bool:
    """An object that has set itself up must not come back marked as ready, without what it has set up."""
    if (
        change.kind != "slot"
        or isinstance(change.node, Scope)
        or not any(change.node is n for n in unfinished)
    ):
        return False
    is_counter = type(change.node.first.get(change.key)) in (int, float)
    return type(change.value) is bool or not (
        is_counter or is_users_module(type(change.node.value).__module__)
    )
