"""The recipes that are installed, by any package. Listing them loads none, nor torch."""

from importlib.metadata import EntryPoints, entry_points


def recipes() -> EntryPoints:
    return entry_points(group="onward.recipes")


def recipe_names() -> list[str]:
    return sorted(recipes().names)
