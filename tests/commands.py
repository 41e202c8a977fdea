"""The `onward` command, called in the test's own process. `processes.onward` gives it a new one."""

import io
import json
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib.metadata import entry_points

import pytest
from typer.main import get_command

from onward import OnwardError
from onward.cli import app

_parser = cache(lambda: get_command(app))
_recipes = cache(lambda: entry_points(group="onward.recipes"))


def cli(*arguments, exits=0):
    """Return what the command prints to standard output. A refusal is raised as OnwardError.

    The exit status must be `exits`, unless that is None.
    """
    with redirect_stdout(io.StringIO()) as out:
        status = _parser().main(list(map(str, arguments)), "onward", standalone_mode=False) or 0
    assert exits in (status, None), f"exit status {status}\n{out.getvalue()}"
    return out.getvalue()


def status(folder):
    return json.loads(cli("status", folder, "--json"))


def evaluate(folder, *arguments):
    return json.loads(cli("eval", folder, "--json", *arguments))


def replay(folder, step, *arguments):
    return json.loads(cli("replay", folder, "--step", step, "--json", *arguments))


def recipe_names():
    return sorted(_recipes().names)


def recipe(name):
    """The class of a recipe's task, found by its entry point."""
    return _recipes()[name].load()


@contextmanager
def failing(match):
    """Expect the failure of a run whose input was accepted, for which the command exits 1 and not 2."""
    with pytest.raises(OnwardError, match=match) as caught:
        yield caught
    assert caught.value.exit_status == 1
