"""Runs contenders in turn, each in a process of its own, and prints medians with their range."""

import logging
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

DATA = Path(os.environ.get("ONWARD_DATA", "data"))
EXAMPLES = Path(__file__).parents[2] / "examples"


def device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def now() -> float:
    """Once a GPU has caught up."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def in_turn(
    contenders: Mapping[str, Callable[[], Any]], rounds: int, fresh: bool = False
) -> dict[str, list[Any]]:
    """Apart, so that none gains from what another has set in the process. `fresh` starts anew each time."""
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    options = {
        "mp_context": multiprocessing.get_context("spawn"),
        "max_tasks_per_child": 1 if fresh else None,
    }
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, **options)) for name in contenders}
        for _ in range(rounds):
            for name, measure in contenders.items():
                results[name].append(pools[name].submit(_quietly, measure).result())
    return results


@contextmanager
def timing_steps(first: int, last: int, clock: Callable[[], float] = now) -> Iterator[list[float]]:
    """Gives the times at which those two optimizer steps end, so that no set-up or clean-up counts."""
    from unittest.mock import patch

    from torch.optim import Optimizer

    times, done = [], 0

    def note(*_: Any) -> None:
        nonlocal done
        done += 1
        if done == (first, last, None)[len(times)]:
            times.append(clock())

    # Torch calls this after each step, for profilers. A hook might draw noise, so Onward would seed for it.
    with patch.object(Optimizer, "_optimizer_step_code", note):
        yield times


def spread(values: Sequence[float], digits: int = 0) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def print_table(results: Mapping[str, Sequence[float]], unit: str, base: str, digits: int = 0) -> None:
    """The ratio is the median of each round's own."""
    print(f"| | {unit} | times {base} |\n|---|---|---|")
    for name, values in results.items():
        ratios = [ours / theirs for ours, theirs in zip(values, results[base], strict=True)]
        print(f"| {name} | {spread(values, digits)} | {spread(ratios, 2)} |")
    print(flush=True)


def peak_megabytes() -> float:
    """Not getrusage, whose peak a process inherits from the one that started it."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def _quietly(measure: Callable[[], Any]) -> Any:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    return measure()
