"""Lists the recipes that any package has installed, without loading them or torch."""

from importlib.metadata import EntryPoints, entry_points


def recipes() -> EntryPoints:
    return entry_points(group="onward.recipes")


def recipe_names() -> list[str]:
    return sorted(recipes().names)
