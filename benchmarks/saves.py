"""How long a save of 600 MB holds up training, and how much slower steps run while it is written.

pip install lightning && python benchmarks/saves.py [THREADS]

Each contender saves the same model and AdamW state, in turn, round after round. Only Onward's save
includes checksums; Onward's and torch.distributed.checkpoint's are synced to disk.
"""

import logging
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
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch import nn

import onward

ROUNDS = 7
WIDTH, LAYERS = 1024, 48  # with AdamW's two moments, 605 MB
IsBusy = Callable[[], bool]
Save = Callable[[Path], IsBusy]


class Net(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        self.adamw = torch.optim.AdamW(self.parameters(), fused=True)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.layers(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.adamw

    def step(self) -> None:
        self.training_step(torch.randn(16, WIDTH)).backward()
        self.adamw.step()
        self.adamw.zero_grad()

    def everything(self) -> dict[str, Any]:
        return {"model": self.state_dict(), "optimizer": self.adamw.state_dict()}


def idle() -> bool:
    return False


def memory_copy(net: Net) -> Save:
    tensors = [*net.state_dict().values(), *(t for state in net.adamw.state.values() for t in state.values())]
    buffers = [tensor.clone() for tensor in tensors]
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
        return lambda: any(thread.name == "onward-writer" for thread in threading.enumerate())

    return save


def with_torch_save(net: Net, path: Path) -> IsBusy:
    torch.save(net.everything(), path / "state.pt")
    return idle


def with_dcp(net: Net, path: Path) -> IsBusy:
    future: Any = dcp.async_save(net.everything(), checkpoint_id=path, no_dist=True)
    return lambda: not future.done()


def with_lightning(net: Net, plugin: AsyncCheckpointIO | None) -> Save:
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", plugins=plugin, **quiet)
    trainer.fit(net, iter([torch.randn(16, WIDTH)]))
    net.adamw.zero_grad()

    def save(path: Path) -> IsBusy:
        trainer.save_checkpoint(path / "state.ckpt")
        if plugin is None:
            return idle
        after: Future[None] = plugin._executor.submit(idle)  # its one thread takes tasks in order
        return lambda: not after.done()

    return save


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def main(root: Path, net: Net, run: onward.Run) -> None:
    net.step()
    contenders: dict[str, Save] = {
        "Lightning": with_lightning(net, None),
        "Lightning, AsyncCheckpointIO": with_lightning(net, AsyncCheckpointIO()),
        "torch.save": partial(with_torch_save, net),
        "dcp.async_save": partial(with_dcp, net),
        "memory copy": memory_copy(net),
        "Onward": with_onward(run),
    }
    stalls, slowdowns, lost = defaultdict(list), defaultdict(list), defaultdict(list)
    first = {}
    for _ in range(1 + ROUNDS):
        for name, save in contenders.items():
            (root / "peer").mkdir()
            usual = statistics.median(timed(net.step)[0] for _ in range(3))
            stall, is_busy = timed(partial(save, root / "peer"))
            steps = []
            while is_busy():
                steps.append(timed(net.step)[0])
            shutil.rmtree(root / "peer")
            if name not in first:
                first[name] = stall
                continue
            stalls[name].append(stall)
            slowdowns[name].append(statistics.mean(steps) / usual if steps else 1.0)
            lost[name].append(stall + sum(steps) - usual * len(steps))

    copy = statistics.median(stalls["memory copy"])
    print(f"threads: {torch.get_num_threads()}; a step: {usual * 1e3:.0f} ms; medians of {ROUNDS} rounds")
    print("| | stall, ms (range) | times the copy | first save, ms | steps while writing | time lost, ms |")
    for name, values in stalls.items():
        stall = statistics.median(values)
        print(
            f"| {name} | {stall * 1e3:.0f} ({min(values) * 1e3:.0f} to {max(values) * 1e3:.0f}) "
            f"| {stall / copy:.2f} | {first[name] * 1e3:.0f} | {statistics.median(slowdowns[name]):.2f} "
            f"| {statistics.median(lost[name]) * 1e3:.0f} |"
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_flush_denormal(True)  # so deep a stack of plain layers has vanishing gradients
    torch.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else torch.get_num_threads())
    with tempfile.TemporaryDirectory() as scratch:
        net = Net()
        with onward.Run(f"{scratch}/run", model=net, optimizer=net.adamw, save_every=1, keep=1) as run:
            main(Path(scratch), net, run)
            run.finish()
