"""Kills examples/careless.py, starts it again, and compares it with an undisturbed run. For `make demo`."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[1] / "examples" / "careless.py"
LAST_WORDS = "epoch 6:"  # about halfway between two checkpoints


def train(folder: str) -> list[str]:
    return [sys.executable, "-u", str(SCRIPT), folder]


def announce(text: str) -> None:
    print(f"\n== {text}", flush=True)


def main() -> int:
    announce("examples/careless.py names only its model and optimizer. It starts, and gets SIGKILL.")
    with subprocess.Popen(train("killed"), stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if line.startswith(LAST_WORDS):
                process.kill()
            print(line, end="", flush=True)
    if process.returncode != -signal.SIGKILL:
        sys.exit(f"The script ended with status {process.returncode} before it could be killed.")

    announce("Killed. The same command again:")
    subprocess.run(train("killed"), check=True)

    announce("A run that nobody disturbs, and then `onward diff killed undisturbed`:")
    subprocess.run(train("undisturbed"), check=True, stdout=subprocess.DEVNULL)
    return subprocess.call([sys.executable, "-m", "onward", "diff", "killed", "undisturbed"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        sys.exit(main())
