"""Notices that the script now starts found state with another value, which a restore would undo."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from onward.checkpoint.codec.instances import Classes
from onward.checkpoint.discovery.changes import Change
from onward.checkpoint.discovery.graph import Graph
from onward.checkpoint.discovery.kinds import is_same
from onward.checkpoint.discovery.nodes import ABSENT, Scope
from onward.checkpoint.discovery.pieces import Piece
from onward.checkpoint.discovery.source import is_set_plainly


class FirstValues:
    """Tells an edited first value from one that the script has worked out from restored state."""

    def __init__(self, named: Mapping[str, Any], sees_stack: bool) -> None:
        self._named = named
        self._sees_stack = sees_stack
        self._before_restore: dict[str, Any] = {}
        self.edited: dict[str, tuple[str, str]] = {}
        """The first values that were and are. These pieces are not put back."""
        self.notes: list[str] = []

    def look_before_restore(self, pieces: list[Piece]) -> None:
        if not (described := [piece for piece in pieces if piece["first"]]):
            return
        graph = Graph(self._named, Classes(()), (), self._sees_stack)
        graph.add_variables()
        for piece in described:
            with suppress(LookupError):
                holder = graph.resolve(tuple(piece["path"][:-1]))
                self._before_restore[piece["label"]] = holder.first[piece["path"][-1]]

    def compare(self, piece: Piece, change: Change, now: str | None) -> None:
        was, label = piece["first"], piece["label"]
        if None in (was, now) or was == now:
            return
        is_slot, key = change.kind == "slot", change.path[-1]
        holder = change.node if is_slot else change.node.parent
        first = holder.first.get(key) if holder else None
        if is_slot and is_same(first, piece.get("value")):  # the script has restored it itself
            return
        is_plain = isinstance(holder, Scope) and holder.place and is_set_plainly(str(key), *holder.place)
        was_there = is_same(first, self._before_restore.get(label, ABSENT))
        has_another_shape = not (is_slot or isinstance(first, dict | list))
        if has_another_shape or is_plain or was_there:
            self.edited[label] = _shown(was), _shown(now)
        else:
            self.notes.append(
                f"`{label}` now starts as {_shown(now)}, not {_shown(was)}. It goes on from its stored value."
            )


def _shown(first: Any) -> str:
    return str(first).removesuffix(".0")
