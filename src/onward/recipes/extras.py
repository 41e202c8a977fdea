"""A recipe's own dependencies, imported on first use: some take seconds, and any may be missing."""

from importlib import import_module
from typing import Any

from onward.errors import OnwardError


def needed(module: str, recipe: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise OnwardError(
            f"The {recipe} recipe needs {module.partition('.')[0]}. "
            f'Run pip install ".[{recipe}]" in the Onward checkout.'
        ) from error
