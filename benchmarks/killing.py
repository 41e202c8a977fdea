"""Trains an example's config with SIGKILLs on the way."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).parents[1] / "examples"
ONWARD = [sys.executable, "-m", "onward"]


def start(config: str, folder: Path, settings: Sequence[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen([*ONWARD, "train", str(EXAMPLES / config), f"dir={folder}", *settings])


def checkpoint(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:08d}"


def wait_for(process: subprocess.Popen[bytes], folder: Path, step: int) -> None:
    while not (checkpoint(folder, step) / "manifest.json").exists():
        if process.poll() is not None:
            sys.exit(f"The run ended with {process.returncode} before step {step}.")
        time.sleep(0.5)


def kill_after(process: subprocess.Popen[bytes], folder: Path, step: int) -> None:
    wait_for(process, folder, step)
    time.sleep(random.Random(step).uniform(2, 12))
    process.kill()
    print(f"{folder.name}: killed after step {step}, status {process.wait()}", flush=True)


def train(config: str, folder: Path, *settings: str, kills: Sequence[int] = ()) -> None:
    """Each kill comes some seconds after that step's checkpoint."""
    began = time.monotonic()
    for step in kills:
        kill_after(start(config, folder, settings), folder, step)
    if status := start(config, folder, settings).wait():
        sys.exit(status)
    print(f"{folder.name}: {(time.monotonic() - began) / 60:.1f} minutes", flush=True)


def onward(*arguments: object) -> str:
    return subprocess.run(
        [*ONWARD, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def rows(folder: Path, split: str) -> list[dict[str, Any]]:
    logged = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row for row in logged if row["split"] == split]
