"""Step time beside DistributedDataParallel, on the same model, batches and processes.

torchrun --standalone --nproc-per-node 2 benchmarks/ddp.py

The contenders take one step each in turn, so that a machine whose speed drifts treats all alike. All
compute the same loss, log it, and step a fused AdamW.
"""

import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import onward

STEPS, WARM_UP = 44, 4
VOCABULARY, WIDTH, LAYERS, LENGTH, PER_SLICE = 4096, 256, 4, 64, 8


def model() -> nn.Module:
    onward.seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(LAYERS)]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY)).to(DEVICE)


def data(slices: int) -> TensorDataset:
    return TensorDataset(torch.randint(VOCABULARY, (PER_SLICE * slices * STEPS, LENGTH)))


def loss_of(net: nn.Module, tokens: Tensor) -> Tensor:
    tokens = tokens.to(DEVICE)
    return nn.functional.cross_entropy(net(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten())


def with_ddp(slices: int) -> Iterator[None]:
    net, rows, turns = DistributedDataParallel(model()), data(slices), slices // dist.get_world_size()
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    losses = []
    for number, (tokens,) in enumerate(DataLoader(rows, PER_SLICE, sampler=DistributedSampler(rows)), 1):
        with net.no_sync() if number % turns else nullcontext():
            losses.append((loss := loss_of(net, tokens) / turns).detach())
            loss.backward()
        if not number % turns:
            optimizer.step()
            optimizer.zero_grad()
            yield


def with_own_loop(slices: int, folder: str) -> Iterator[None]:
    net = model()
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    with onward.Run(folder, model=net, optimizer=optimizer, log_every=10) as run:
        for step in run.steps(data(slices), PER_SLICE * slices, slices=slices, epochs=1):
            for (tokens,) in step:
                (loss := loss_of(net, tokens)).backward()
                run.log(loss=loss)
            optimizer.step()
            optimizer.zero_grad()
            yield


def with_trainer(slices: int, folder: str, after_step: Callable[[], None]) -> None:
    class Words(onward.Task):
        def model(self) -> nn.Module:
            return model()

        def data(self, split: str) -> TensorDataset | None:
            return data(slices) if split == "train" else None

        def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
            return loss_of(model, batch[0])

    def hook(*_: object) -> None:
        if not inside:  # the others' optimizers come here too
            inside.append(True)
            after_step()
            inside.clear()

    inside: list[bool] = []
    handle = register_optimizer_step_post_hook(hook)
    onward.train(
        Words(), dir=folder, epochs=1, batch_size=PER_SLICE * slices, slices=slices, deterministic=False
    )
    handle.remove()


def step_times(slices: int, folder: str) -> dict[str, list[float]]:
    others = {"DistributedDataParallel": with_ddp(slices), "own loop": with_own_loop(slices, f"{folder}/own")}
    times, began = defaultdict(list), time.perf_counter()

    def lap(name: str) -> None:
        nonlocal began
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times[name].append(time.perf_counter() - began)
        dist.barrier()
        began = time.perf_counter()

    def the_others_turn() -> None:
        lap("trainer")
        for name, steps in others.items():
            next(steps)
            lap(name)

    with_trainer(slices, f"{folder}/trainer", the_others_turn)
    for steps in others.values():
        list(steps)
    return {name: times[name][WARM_UP:] for name in (*others, "trainer")}


def main() -> None:
    processes, folder = dist.get_world_size(), [tempfile.mkdtemp() if not dist.get_rank() else ""]
    dist.broadcast_object_list(folder)
    lines = [f"{processes} processes, {sum(p.numel() for p in model().parameters()) / 1e6:.1f}M parameters"]
    lines.append("| slices | | median step | median ratio to DDP in the same turn (quartiles) |")
    for slices in (processes, 2 * processes):
        times = step_times(slices, f"{folder[0]}/{slices}")
        for name, values in times.items():
            ratios = [a / b for a, b in zip(values, times["DistributedDataParallel"], strict=True)]
            low, ratio, high = statistics.quantiles(ratios)
            step = statistics.median(values) * 1e3
            lines.append(f"| {slices} | {name} | {step:.0f} ms | {ratio:.3f} ({low:.2f} to {high:.2f}) |")
    if not dist.get_rank():
        shutil.rmtree(folder[0])
        print("\n".join(lines))


if __name__ == "__main__":
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    DEVICE = (
        torch.device("cuda", dist.get_node_local_rank()) if torch.cuda.is_available() else torch.device("cpu")
    )
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    main()
    dist.destroy_process_group()
