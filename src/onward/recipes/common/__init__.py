"""What several recipes share."""

from importlib import import_module
from typing import Any

from onward.toolkit import missing_extra


def needed(module: str, recipe: str) -> Any:
    """Import a recipe's own dependency on first use: some take seconds, and any may be missing."""
    try:
        return import_module(module)
    except ImportError as error:
        raise missing_extra(f"The {recipe} recipe", module, recipe) from error
