"""Defines Onward's errors and warning, and helps to word their messages."""

import json
import shlex
from collections.abc import Iterable
from difflib import get_close_matches


class OnwardError(Exception):
    """Bad input or a refusal. The message names the cause and the cure."""

    exit_status = 2


class DamageError(OnwardError):
    """A checkpoint is not what was written."""


class RunFailure(OnwardError):
    """The run cannot go on, though its input was accepted: a full disk, a loss that is not finite."""

    exit_status = 1


class OnwardWarning(UserWarning):
    """The run goes on, but not as the user may expect."""


def headline(error: BaseException) -> str:
    """Say in one line why a run failed."""
    return str(error).partition("\n")[0] if isinstance(error, OnwardError) else type(error).__name__


def missing_extra(user: str, module: str, extra: str) -> OnwardError:
    """Make the error for an optional package that is not installed.

    Its pip command names where this copy came from, since Onward is not on PyPI.
    """
    from importlib.metadata import distribution
    from urllib.parse import unquote

    origin = json.loads(distribution("onward").read_text("direct_url.json") or "{}")
    url, vcs = origin.get("url"), origin.get("vcs_info")
    if vcs:  # older pips refuse a git URL with no host
        url = url.replace("file:///", "file://localhost/", 1)
    source = f" @ {vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else f" @ {url}" if url else ""
    target = shlex.quote(f"onward[{extra}]{source}")
    if origin.get("dir_info", {}).get("editable"):
        target = "-e " + shlex.quote(f"{unquote(url.removeprefix('file://'))}[{extra}]")
    return OnwardError(f"{user} needs {module.partition('.')[0]}. Install it with: pip install {target}")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to a misspelt word, or else lists the choices."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if near := get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[near[0]]}?"
    listed = list(by_lower_case.values())
    if not listed:
        return "There are none to choose from."
    return f"Choose from: {', '.join(listed[:30])}{', ...' if len(listed) > 30 else '.'}"
