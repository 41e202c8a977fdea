"""How long a save of 600 MB holds up training, and how much slower steps run while it is written.

python benchmarks/speed/saves.py [THREADS]

Each contender saves the same model and AdamW state, in turn, round after round. Only Onward's save
includes checksums; Onward's and torch.distributed.checkpoint's are synced to disk. Training has one thread
unless told otherwise, so that a writer in the background has a core.
"""

import json
import logging
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import lightning
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from measuring import device, now, spread
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import onward

ROUNDS = 15
WIDTH, LAYERS = 1024, 48  # with AdamW's two moments, 605 MB
QUIET = 5  # steps that are timed before each save
CYCLE = 14 if device() == "cpu" else 400  # the trainer's steps between saves, enough for one to end
IsBusy = Callable[[], bool]
Save = Callable[[Path], IsBusy]


class Net(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).to(device())
        self.adamw = torch.optim.AdamW(self.parameters(), 1e-6, fused=True)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.layers(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.adamw

    def step(self) -> None:
        self.training_step(torch.randn(16, WIDTH, device=device())).backward()
        self.adamw.step()
        self.adamw.zero_grad()

    def everything(self) -> dict[str, Any]:
        return {"model": self.state_dict(), "optimizer": self.adamw.state_dict()}


def idle() -> bool:
    return False


def is_writing() -> bool:
    return any(thread.name == "onward-writer" for thread in threading.enumerate())


def memory_copy(net: Net) -> Save:
    tensors = [*net.state_dict().values(), *(t for state in net.adamw.state.values() for t in state.values())]
    buffers = [torch.empty_like(t, device="cpu", pin_memory=t.is_cuda) for t in tensors]
    print(f"state: {sum(tensor.nbytes for tensor in tensors) / 1e6:.0f} MB")

    def save(_: Path) -> IsBusy:
        for buffer, tensor in zip(buffers, tensors, strict=True):
            buffer.copy_(tensor)
        return idle

    return save


def with_onward(run: onward.Run) -> Save:
    boundaries = run.batches(steps=10**6)

    def save(_: Path) -> IsBusy:
        next(boundaries)
        return is_writing

    return save


def with_torch_save(net: Net, path: Path) -> IsBusy:
    torch.save(net.everything(), path / "state.pt")
    return idle


def with_dcp(net: Net, stager: DefaultStager | None, path: Path) -> IsBusy:
    """A stager that is used again keeps its buffers, as Onward does."""
    started: Any = dcp.async_save(net.everything(), checkpoint_id=path, no_dist=True, async_stager=stager)
    future = getattr(started, "upload_completion", started)
    return lambda: not future.done()


def with_lightning(net: Net, plugin: AsyncCheckpointIO | None) -> Save:
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(max_steps=1, accelerator=device(), plugins=plugin, **quiet)
    trainer.fit(net, iter([torch.randn(16, WIDTH)]))
    net.to(device()).adamw.zero_grad()
    net.adamw.load_state_dict(net.adamw.state_dict())  # Lightning has left the moments on the CPU

    def save(path: Path) -> IsBusy:
        trainer.save_checkpoint(path / "state.ckpt")
        if plugin is None:
            return idle
        after: Future[None] = plugin._executor.submit(idle)  # its one thread takes tasks in order
        return lambda: not after.done()

    return save


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = now()
    result = work()
    return now() - began, result


Costs = dict[str, list[tuple[float, float]]]
"""For each contender and round: the stall, and all the time lost."""


def one_round(contenders: dict[str, Save], net: Net, folder: Path, costs: Costs) -> None:
    for name, save in contenders.items():
        folder.mkdir()
        usual = statistics.median(timed(net.step)[0] for _ in range(QUIET))
        stall, is_busy = timed(partial(save, folder))
        steps = []
        while is_busy():
            steps.append(timed(net.step)[0])
        shutil.rmtree(folder)
        costs[name].append((stall, stall + sum(steps) - usual * len(steps)))


@dataclass
class Layers(onward.Task):
    timer: ClassVar[onward.Callback]

    def callbacks(self) -> list[onward.Callback]:
        return [self.timer]

    def model(self) -> nn.Module:
        return Net().layers.cpu()

    def data(self, split: str) -> torch.Tensor | None:
        return torch.randn(1024, WIDTH) if split == "train" else None

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return model(batch).square().mean()


class Timer(onward.Callback):
    """The trainer owns its loop, so the others take their turn inside it, some steps before each save."""

    def __init__(self, others: Callable[[], None], costs: Costs) -> None:
        self._others, self._costs = others, costs
        self._steps: list[float] = []
        self._began, self._was_writing = now(), False

    def on_step_end(self, run: onward.Run) -> None:
        if self._was_writing or len(self._steps) < QUIET + 1:  # as for the others: before, and during
            self._steps.append(now() - self._began)
        if (run.step + QUIET) % CYCLE == 0:
            while is_writing():
                time.sleep(0.01)
            if run.step > CYCLE:
                before, during = self._steps[:QUIET], self._steps[QUIET:]
                lost = sum(during) - statistics.median(before) * len(during)
                events = map(json.loads, Path(run.dir, "events.jsonl").read_text().splitlines())
                stall = [event["stall_seconds"] for event in events if event["event"] == "save"][-1]
                self._costs["Onward, trainer"].append((stall, lost))
                self._others()
            self._steps = []
        self._began, self._was_writing = now(), is_writing()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def main(root: Path, net: Net, run: onward.Run) -> None:
    net.step()
    on_gpu = device() == "cuda"
    staging = StagingOptions(
        use_pinned_memory=on_gpu,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=on_gpu,
    )
    contenders: dict[str, Save] = {
        "Lightning": with_lightning(net, None),
        "Lightning, AsyncCheckpointIO": with_lightning(net, AsyncCheckpointIO()),
        "torch.save": partial(with_torch_save, net),
        "dcp.async_save": partial(with_dcp, net, None),
        "dcp.async_save, one stager": partial(with_dcp, net, DefaultStager(staging)),
        "memory copy": memory_copy(net),
        "Onward, own loop": with_onward(run),
    }
    costs: Costs = defaultdict(list)
    settings = {
        "steps": CYCLE * (ROUNDS + 2) - 1,
        "batch_size": 16,
        "checkpoint": {"every": CYCLE, "keep": 1},
    }
    Layers.timer = Timer(partial(one_round, contenders, net, root / "peer", costs), costs)
    onward.train(Layers(), dir=root / "trainer", optimizer={"lr": 1e-6}, **settings)

    copies = [1e3 * stall for stall, _ in costs["memory copy"][1:]]
    print(f"threads: {torch.get_num_threads()}; a step: {timed(net.step)[0] * 1e3:.0f} ms; {ROUNDS} rounds")
    print("| | stall, ms | times the copy | all time lost, ms | first stall, ms |\n|---|---|---|---|---|")
    for name, ((first, _), *later) in costs.items():
        stalls, lost = ([1e3 * seconds for seconds in column] for column in zip(*later, strict=True))
        ratios = [stall / copy for stall, copy in zip(stalls, copies, strict=True)]
        print(f"| {name} | {spread(stalls)} | {spread(ratios, 2)} | {spread(lost)} | {first * 1e3:.0f} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    os.environ["MALLOC_PERTURB_"] = "0"  # any such variable stops the trainer tuning the allocator for all
    torch.set_flush_denormal(True)  # so deep a stack of plain layers has vanishing gradients
    torch.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else 1)
    with tempfile.TemporaryDirectory() as scratch:
        net = Net()
        with onward.Run(f"{scratch}/run", model=net, optimizer=net.adamw, save_every=1, keep=1) as run:
            main(Path(scratch), net, run)
            run.finish()
