"""From a new process to its first step, at step 10 and at step 1,000,000 of a billion examples.

The long run logs every step and keeps a thousand checkpoints, so it also shows what a large folder costs.
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

from measuring import print_table, spread

ROUNDS, SHORT, LONG, CHECKPOINTS = 7, 10, 1_000_000, 1000


def train(folder: str, steps: int, leaves_at_once: bool) -> None:
    import torch

    import onward
    import onward.run.run  # which would otherwise load at its first use

    began, model = time.perf_counter(), torch.nn.Linear(8, 8)
    with onward.Run(folder, model=model, save_every=LONG // CHECKPOINTS, keep=CHECKPOINTS) as run:
        for numbers in run.batches(range(10**9), 4, steps=steps, collate=sum):
            if leaves_at_once:
                print(time.perf_counter() - began, flush=True)
                os._exit(0)
            run.log(numbers=numbers)


def timed(*command: object) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True, text=True)
    return time.perf_counter() - began, done.stdout


def main(root: Path) -> None:
    from onward.checkpoint.reading import pick
    from onward.checkpoint.writing import clear_old
    from onward.storage.folder import open_folder

    folders = {f"step {steps:,}": root / str(steps) for steps in (SHORT, LONG)}
    for folder in folders.values():
        timed(__file__, folder, folder.name)
    whole, own = ({name: [] for name in folders} for _ in range(2))
    for _ in range(ROUNDS):
        for name, folder in folders.items():
            seconds, said = timed(__file__, folder, 2 * LONG, "leave")
            whole[name].append(seconds * 1e3), own[name].append(float(said) * 1e3)
    print_table(whole, "ms from the command to its first step", "step 10")
    print_table(own, "of those, after the imports", "step 10")

    for name, folder in folders.items():
        run = open_folder(folder)
        clear = partial(clear_old, run, pick(run, "last").manifest, 2 * CHECKPOINTS)
        seconds = min(timeit.repeat(clear, number=1))
        print(f"At {name}, looking for checkpoints to clear takes {1e3 * seconds:.1f} ms.")
    page = root / "report.html"
    for command, *options in (["status"], ["check"], ["report", "--out", page]):
        short, long = (
            spread([timed("-m", "onward", command, folder, *options)[0] for _ in range(3)], 2)
            for folder in folders.values()
        )
        print(f"onward {command}: {short} s on the short run, and {long} s on the long one.")
    print(f"The long run's report has {page.stat().st_size / 1e3:.0f} KB.")


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1], int(sys.argv[2]), bool(sys.argv[3:]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
