"""Follows state whose variable or function the script has renamed since the checkpoint."""

import math
from collections.abc import Iterator

from onward.checkpoint.discovery.graph import Graph
from onward.checkpoint.discovery.nodes import Scope
from onward.checkpoint.discovery.pieces import Lost, Piece

Variables = dict[str, dict[str, str]]
"""How each variable began, by scope and name."""


def variables_of(scopes: list[Scope]) -> Variables:
    return {str(scope.path[0]): _beginnings(scope) for scope in scopes}


def follow_renames(graph: Graph, was: Variables, pieces: list[Piece]) -> Iterator[str | Lost]:
    """Lead the paths of those that are gone to new ones that begin alike. Yield what the user should know."""
    now = variables_of(graph.scopes())
    gone, new = (_functions(a, b) for a, b in ((was, now), (now, was)))
    if len(gone) == len(new):
        graph.renamed |= {(old,): name for old, name in zip(gone, new, strict=True)}
    places = {(str(piece["path"][0]), str(piece["path"][1])) for piece in pieces}
    for scope, name in sorted(place for place in places if place not in graph.renamed):
        before, after = was.get(scope, {}), now.get(graph.renamed.get((scope,), scope), {})
        if name in after or name not in before:
            continue
        rivals = [each for each in before if each not in after and before[each] == before[name]]
        heirs = [each for each in after if each not in before and after[each] == before[name]]
        if len(heirs) == len(rivals) == 1:
            graph.renamed[scope, name] = heirs[0]
            yield f"`{name}` is gone and `{heirs[0]}` is new, so that gets its saved value."
        elif heirs:
            fault = f"is gone, and any of {', '.join(f'`{each}`' for each in heirs)} may be its new name"
            yield Lost(name, None, fault, "Put the name back, and rename one at each restart.", True)


def _functions(these: Variables, others: Variables) -> list[str]:
    return [name for name in these if name.startswith("function ") and name not in others]


def _beginnings(scope: Scope) -> dict[str, str]:
    """One that each epoch sets anew has no first value."""
    of_the_epoch = {name: "" for name in sorted(scope.live) if name in scope.value}
    return of_the_epoch | {name: _beginning(first) for name, first in scope.first.items()}


def _beginning(first: object) -> str:
    """Other numbers than these may be readings of a clock, or secrets."""
    is_plain = type(first) in (bool, int, float) and first in (0, 1, -1, math.inf, -math.inf)
    return repr(first) if is_plain else type(first).__name__
