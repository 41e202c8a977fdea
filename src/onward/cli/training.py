"""Commands that start runs."""

import re
import signal
import sys
import time
from typing import Annotated

from typer import Argument, Exit, Option

from onward.errors import OnwardError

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
    from onward.distributed.launch import join
    from onward.trainer.config.train_config import config_from_command
    from onward.trainer.trainer import Trainer

    join()  # first, so that even a mistake in the settings is shown once
    Trainer(config_from_command(what, overrides or [])).train(accept_changes, began)


def _recipes() -> list[str]:
    from onward.trainer.config.recipe_index import recipe_names

    return recipe_names()


def init(
    recipe: Annotated[str, Argument(help="A recipe, such as digits or classify.", autocompletion=_recipes)],
) -> None:
    """Print a commented config to start from."""
    from onward.trainer.config.lookup import starter_config

    print(starter_config(recipe), end="")


def drill(
    words: Annotated[
        list[str],
        Argument(
            metavar="WHAT [KEY=VALUE]... | -- COMMAND...",
            help="What `onward train` takes, or after -- any command that uses onward.Run.",
        ),
    ],
    kills: Annotated[int, Option(min=1, help="How many times to kill the run.")] = 3,
    processes: Annotated[
        str, Option(metavar="N,N...", help="Start with torchrun, on each number of processes in turn.")
    ] = "",
    seed: Annotated[int, Option(help="Chooses the moments of the kills.")] = 0,
) -> None:
    """Kill a run at random moments, in scratch folders, and prove that it equals an undisturbed one."""
    from onward.tools import drill as tool

    if not re.fullmatch(r"|[1-9][0-9]{0,3}( *, *[1-9][0-9]{0,3})*", processes):
        raise OnwardError(f"--processes is {processes!r}. Give numbers of processes, such as 4,1,3.")
    counts = [int(count) for count in processes.split(",") if count]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the drilled command is ended too
    command = words if "--" in sys.argv else [sys.executable, "-m", "onward", "train", *words]
    if not tool.drill(
        command, max(kills, len(counts) - 1), seed, counts, lambda line: print(line, flush=True)
    ):
        raise Exit(1)


COMMANDS = (train, init, drill)
