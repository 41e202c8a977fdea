"""SIGKILLs the digits recipe at random moments, and compares each run with an undisturbed one.

python benchmarks/kills.py [KILLS]
"""

import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.process import BaseProcess
from pathlib import Path

from onward.tools.check import check_run
from onward.tools.diff import compare_runs
from onward.tools.status import read_status

STEPS = 400
# Forked from a server that has only done the imports, which would otherwise take most of the time.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "onward.trainer.trainer",
        "onward.recipes.digits",
        "torch._dynamo",
        "torch.profiler._cupti_monitor",
        "tensorboard.summary.writer.record_writer",
    ]
)


def train(folder: Path, seed: int, every: int, workers: int) -> None:
    import onward

    os.dup2(os.open(f"{folder}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    multiprocessing.set_start_method("fork", force=True)
    settings = {"steps": STEPS, "slices": 2, "threads": 1, "checkpoint": {"every": every, "keep": 1}}
    onward.train("digits", dir=folder, seed=seed, workers=workers, **settings)


def start(folder: Path, seed: int, every: int = STEPS, workers: int = 0) -> BaseProcess:
    process = CONTEXT.Process(target=train, args=(folder, seed, every, workers))
    process.start()
    return process


def newest(folder: Path) -> int:
    return max((int(path.parent.name[5:]) for path in folder.glob("checkpoints/*/manifest.json")), default=-1)


def moment(folder: Path, events_before: int) -> str:
    if size_of_events(folder) == events_before:
        return "while starting or restoring"
    return "during a save or a clean-up" if any(folder.glob("checkpoints/*/unfinished")) else "between saves"


def size_of_events(folder: Path) -> int:
    return path.stat().st_size if (path := folder / "events.jsonl").exists() else 0


def one_run(root: Path, seed: int, kills: Counter[str], wanted: int) -> str | None:
    """What went wrong, if anything."""
    chance = random.Random(seed)
    whole, killed = root / "whole", root / "killed"
    start(whole, seed).join()
    began = time.monotonic()
    start(whole, seed).join()  # takes as long as a start and a restore
    window = 2.5 * (time.monotonic() - began)
    while True:
        before, events = newest(killed), size_of_events(killed)
        process = start(killed, seed, chance.choice([1, 2, 3, 7]), chance.choice([0, 0, 0, 1]))
        process.join(chance.uniform(0, window) if kills.total() < wanted else None)
        process.kill()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            break
        kills[moment(killed, events)] += 1
        if newest(killed) < before:
            return f"the checkpoint of step {before} was lost"
    if process.exitcode:
        return Path(f"{killed}.log").read_text()[-2000:]
    status = read_status(str(killed))
    if (killed / "damaged").exists() or status["inexact"] or not check_run(str(killed), lambda _: None):
        return "a kill left damage"
    comparison = compare_runs(str(whole), str(killed))
    return None if comparison.is_same else str(comparison)


def main(wanted: int) -> None:
    kills: Counter[str] = Counter()
    runs = faults = 0
    while kills.total() < wanted:
        with tempfile.TemporaryDirectory() as root:
            fault = one_run(Path(root), runs, kills, wanted)
        print(f"seed {runs}: {fault or 'exact'} ({kills.total()} kills so far)", flush=True)
        runs, faults = runs + 1, faults + bool(fault)
    print(f"{kills.total()} SIGKILLs in {runs} runs of {STEPS} steps: {dict(kills)}")
    print(f"lost or inexact runs: {faults}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
