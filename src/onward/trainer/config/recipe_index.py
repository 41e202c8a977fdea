"""Lists the recipes that any package has installed, without loading them or torch."""

from functools import cache
from importlib.metadata import EntryPoints, entry_points


@cache
def recipes() -> EntryPoints:
    """Read the entry points once, since that opens a file of every installed package."""
    return entry_points(group="onward.recipes")


def recipe_names() -> list[str]:
    return sorted(recipes().names)
