"""Commands that start runs."""

import time
from typing import Annotated

from typer import Argument, Option

What = Annotated[str, Argument(help="A YAML file, a recipe, file.py:Class, module:Class or a run folder.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, such as optimizer.lr=1e-4.")
]


def train(
    what: What,
    overrides: Overrides = None,
    accept_changes: Annotated[
        bool, Option("--accept-changes", help="Resume even though settings or data have changed.")
    ] = False,
) -> None:
    """Start a run, or resume it."""
    began = time.monotonic()
    from onward.training.job import job_from_command
    from onward.training.trainer import Trainer

    Trainer(job_from_command(what, overrides or [])).train(accept_changes, began)


def init(recipe: Annotated[str, Argument(help="A recipe, such as digits or classify.")]) -> None:
    """Print a commented config to start from."""
    from onward.training.lookup import starter_config

    print(starter_config(recipe), end="")


COMMANDS = (train, init)
