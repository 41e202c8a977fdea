"""The `onward` command: registers the subcommands, and turns errors into messages and exit statuses."""

import sys
import warnings
from typing import Annotated

import typer

from onward.cli.commands import COMMANDS
from onward.errors import OnwardError, OnwardWarning

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in COMMANDS:
    app.command()(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"onward {version('onward')}")
        raise typer.Exit


@app.callback()
def _onward(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train PyTorch models. Kill a run, give the same command again, and get the same bytes."""


def main() -> None:
    with_source = warnings.formatwarning
    warnings.formatwarning = lambda message, category, *place: (
        f"{message}\n" if category is OnwardWarning else with_source(message, category, *place)
    )
    try:
        app(prog_name="onward")
    except OnwardError as error:
        launch = sys.modules.get("onward.distributed.launch")
        if launch is None or launch.is_first_to_tell(error):
            print(error, file=sys.stderr)
        sys.exit(error.exit_status)
