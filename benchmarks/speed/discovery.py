"""What found state and the witness add to a step, a save, an epoch and a start, for DistilBERT's shape.

python benchmarks/speed/discovery.py [ROUNDS] [BATCH]

One loop runs with both on and with both patched out, in turn, each time in a new process. Then it runs again
with a data set of a million Python objects and a frozen teacher of 2 GB in scope. Whole steps and stalls vary
by more than what is added to them, so the added functions are also timed by themselves.
"""

import statistics
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
import transformers
from measuring import device, in_turn, now, spread
from torch import nn

import onward
from onward.checkpoint.discovery.changes import Changes
from onward.checkpoint.discovery.found import FoundState
from onward.run import loop
from onward.run import run as run_module
from onward.run.callback import LoopCallback
from onward.run.discovery_callback import DiscoveryCallback
from onward.run.verification import WitnessCallback

ROUNDS, BATCH, TOKENS, CLASSES = 3, 32, 32, 28
CYCLE, WITNESSED = 6, 3  # steps from one save to the next, and how many of them the witness sees
EPOCH = 3 * CYCLE - 1  # so that the second begins at a step that is neither saved nor witnessed
SAVE_INTERVAL = 60  # seconds, about what a run of this size chooses
SCENES = {"A small data set": (1_000, 1), "A million objects and a 2 GB teacher": (1_000_000, 120)}
ROWS = ("plain step", "witnessed step", "save", "epoch", "start")


@dataclass
class Example:
    """Holds one text's tokens and its label."""

    tokens: list[int]
    label: int


class Stopwatch:
    """Times each step, the gap before it, and the share of the added functions in both."""

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.bytes: dict[str, int] = {}
        self._added, self._depth, self._since = 0.0, 0, now()

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            began = now()
            self._depth += 1
            try:
                return function(*args, **kwargs)
            finally:
                self._depth -= 1
                self._added += 0 if self._depth else now() - began

        # Made to pass for Onward's own code, or its variables would be searched as the user's.
        code = wrapper.__code__.replace(co_filename=onward.__file__)
        return FunctionType(code, {"now": now}, closure=wrapper.__closure__)

    def reset(self) -> None:
        self._added, self._since = 0.0, now()

    def lap(self, name: str) -> None:
        self.seconds[name].append(now() - self._since)
        self.seconds[f"added to {name}"].append(self._added)
        self.reset()


def kind_of_gap(step: int) -> str:
    if step in (0, EPOCH):
        return "epoch" if step else "start"
    if step < 2 * CYCLE:  # the first two saves set up their buffers
        return "warm-up"
    return "save" if step % CYCLE == 0 else "witnessed step" if step % CYCLE <= WITNESSED else "plain step"


def time_the_added_work(watch: Stopwatch) -> None:
    for owner in (FoundState, WitnessCallback, DiscoveryCallback):
        for name, method in list(vars(owner).items()):
            if callable(method) and not name.startswith("_"):
                setattr(owner, name, watch.timed(method))
    Changes.note_first_batch = watch.timed(Changes.note_first_batch)
    loop.catch_up = watch.timed(loop.catch_up)


def switch_off() -> None:
    class Idle:
        """Stands in for a part of found state."""

        def __getattr__(self, _: str) -> Callable[..., None]:
            return lambda *_: None

    run_module.WitnessCallback = run_module.DiscoveryCallback = lambda **_: LoopCallback()
    FoundState.begin = lambda self, *_: vars(self).update(changes=Idle(), epochs_data=Idle())
    FoundState.begin_epoch = lambda self: None
    loop.catch_up = lambda *_: []


def collate(examples: list[Example]) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor([each.tokens for each in examples]), torch.tensor([each.label for each in examples])


def wait_for_the_writer() -> None:
    for thread in threading.enumerate():
        if thread.name == "onward-writer":
            thread.join()


def train(folder: Path, watch: Stopwatch, batch_size: int, examples: int, teacher_layers: int) -> None:
    onward.seed(0)
    data = [Example([n % 30_000] * TOKENS, n % CLASSES) for n in range(examples)]
    teacher = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(teacher_layers)))
    teacher.requires_grad_(False).to(device())
    config = transformers.DistilBertConfig(num_labels=CLASSES)
    model = transformers.DistilBertForSequenceClassification(config).to(device())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=2 * EPOCH)
    losses, seen = [], 0

    with onward.Run(folder, model=model, optimizer=optimizer, save_every=CYCLE, keep=1) as run:
        run.ignore("watch")
        watch.reset()
        for _ in run.epochs(2):
            for tokens, labels in run.batches(
                data, batch_size, collate=collate, epoch_size=EPOCH * batch_size
            ):
                watch.lap(kind_of_gap(run.step))
                logits = model(tokens.to(device())).logits + teacher[0].bias[:CLASSES]
                loss = nn.functional.cross_entropy(logits, labels.to(device()))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                run.log(loss=loss)
                losses.append(loss.item())
                seen += len(labels)
                watch.lap("body")
                if (run.step + 1) % CYCLE == 0:  # or the next stall would include the rest of this write
                    wait_for_the_writer()
                if run.step == 2 * EPOCH - 1:  # the last checkpoint that is made inside the loop
                    wait_for_the_writer()
                    note_sizes(folder, watch)
                watch.reset()


def note_sizes(folder: Path, watch: Stopwatch) -> None:
    newest = max((folder / "checkpoints").iterdir())
    watch.bytes = {path.name: path.stat().st_size for path in newest.iterdir()}


def measure(is_on: bool, batch_size: int, scene: tuple[int, int]) -> dict[str, float]:
    """Give the median of each kind of lap in milliseconds, and a checkpoint's bytes."""
    watch = Stopwatch()
    if is_on:
        time_the_added_work(watch)
    else:
        switch_off()
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(scratch, "run"), watch, batch_size, *scene)
    medians = {name: 1000 * statistics.median(values) for name, values in watch.seconds.items()}
    manifest = watch.bytes.pop("manifest.json")
    return medians | {"manifest": manifest, "tensor files": sum(watch.bytes.values())}


def added_share(on: dict[str, float], off: dict[str, float]) -> float:
    """Give the percentage by which training is slower, with one save and its witness in each interval."""
    once = on["added to save"] + WITNESSED * on["added to witnessed step"]
    each_step = on["added to plain step"] + on["added to body"]
    return 100 * (each_step / (off["body"] + off["plain step"]) + once / (1000 * SAVE_INTERVAL))


def report(on: list[dict[str, float]], off: list[dict[str, float]]) -> None:
    def cell(rounds: list[dict[str, float]], name: str, digits: int = 2) -> str:
        return spread([each[name] for each in rounds], digits)

    print("| | off | on | the added functions alone |\n|---|---|---|---|")
    for name in ("body", *ROWS):
        title = "the step's own code" if name == "body" else f"between steps: {name}"
        print(f"| {title}, ms | {cell(off, name)} | {cell(on, name)} | {cell(on, f'added to {name}')} |")
    for name in ("tensor files", "manifest"):
        print(f"| a checkpoint's {name}, bytes | {cell(off, name, 0)} | {cell(on, name, 0)} | |")
    shares = [added_share(*pair) for pair in zip(on, off, strict=True)]
    stalls = [ours["save"] - theirs["save"] for ours, theirs in zip(on, off, strict=True)]
    print(f"\nAdded to training, with a save every minute: {spread(shares, 4)} %. The goal is 1 at most.")
    print(
        f"Added to a save's stall: {cell(on, 'added to save')} ms timed alone, and {spread(stalls, 2)} as "
        "the difference. The goal is 10 at most.\n",
        flush=True,
    )


def main(rounds: int = ROUNDS, batch_size: int = BATCH) -> None:
    for title, scene in SCENES.items():
        contenders = {name: partial(measure, name == "on", batch_size, scene) for name in ("off", "on")}
        results = in_turn(contenders, rounds, fresh=True)
        print(f"{title}:\n")
        report(results["on"], results["off"])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
