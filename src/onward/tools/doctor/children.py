"""Starts new interpreters, as a user would after a kill."""

import os
import re
import subprocess
import sys

from onward.errors import RunFailure

_PATIENCE_SECONDS = 120
_OF_THE_LAUNCHER = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|TORCHELASTIC_.*")


def run_module(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Run `python -m ...` as a process on its own, also under torchrun. `stdout` has all that it printed."""
    try:
        return subprocess.run(
            [sys.executable, "-m", *arguments],
            env={name: value for name, value in os.environ.items() if not _OF_THE_LAUNCHER.fullmatch(name)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise RunFailure(
            f"`python -m {' '.join(arguments)}` took over {_PATIENCE_SECONDS} s, where it should take a few. "
            "See whether other jobs are using the device, and whether the folder's server answers."
        ) from None


def last_lines(output: str) -> str:
    return "\n".join(output.strip().splitlines()[-12:])
