"""Step time beside DistributedDataParallel, on the same model, batches and processes.

torchrun --standalone --nproc-per-node 2 benchmarks/ddp.py

The contenders take turns, round after round. All compute the same loss, log it, and step a fused AdamW.
"""

import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import onward

ROUNDS, STEPS, WARM_UP = 5, 8, 2
VOCABULARY, WIDTH, LAYERS, LENGTH, PER_SLICE = 4096, 256, 4, 64, 8
Tick = Callable[[], None]


def model() -> nn.Module:
    onward.seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(LAYERS)]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY)).to(DEVICE)


def data(slices: int) -> TensorDataset:
    return TensorDataset(torch.randint(VOCABULARY, (PER_SLICE * slices * STEPS, LENGTH)))


def loss_of(net: nn.Module, tokens: Tensor) -> Tensor:
    tokens = tokens.to(DEVICE)
    return nn.functional.cross_entropy(net(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten())


def with_ddp(slices: int, tick: Tick, _folder: str) -> None:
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
            tick()


def with_own_loop(slices: int, tick: Tick, folder: str) -> None:
    net = model()
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    with onward.Run(folder, model=net, optimizer=optimizer, log_every=10) as run:
        for step in run.steps(data(slices), PER_SLICE * slices, slices=slices, epochs=1):
            for (tokens,) in step:
                (loss := loss_of(net, tokens)).backward()
                run.log(loss=loss)
            optimizer.step()
            optimizer.zero_grad()
            tick()


def with_trainer(slices: int, tick: Tick, folder: str) -> None:
    class Words(onward.Task):
        def model(self) -> nn.Module:
            return model()

        def data(self, split: str) -> TensorDataset | None:
            return data(slices) if split == "train" else None

        def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
            return loss_of(model, batch[0])

    hook = register_optimizer_step_post_hook(lambda *_: tick())
    onward.train(
        Words(), dir=folder, epochs=1, batch_size=PER_SLICE * slices, slices=slices, deterministic=False
    )
    hook.remove()


def step_times(contender: Callable[[Tick, str], None], folder: str) -> list[float]:
    ticks: list[float] = []

    def tick() -> None:
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        ticks.append(time.perf_counter())

    contender(tick, folder)
    dist.barrier()
    if not dist.get_rank():
        shutil.rmtree(folder, ignore_errors=True)
    dist.barrier()
    return [after - before for before, after in zip(ticks[WARM_UP - 1 :], ticks[WARM_UP:], strict=False)]


def main() -> None:
    processes, folder = dist.get_world_size(), [tempfile.mkdtemp() if not dist.get_rank() else ""]
    dist.broadcast_object_list(folder)
    contenders = {"DistributedDataParallel": with_ddp, "own loop": with_own_loop, "trainer": with_trainer}
    lines = [f"{processes} processes, {sum(p.numel() for p in model().parameters()) / 1e6:.1f}M parameters"]
    for slices in (processes, 2 * processes):
        medians = defaultdict(list)
        for _ in range(ROUNDS):
            for name, contender in contenders.items():
                medians[name].append(statistics.median(step_times(partial(contender, slices), folder[0])))
        base = statistics.median(medians["DistributedDataParallel"])
        for name, values in medians.items():
            median, spread = statistics.median(values), f"{min(values) * 1e3:.0f} to {max(values) * 1e3:.0f}"
            lines.append(
                f"| {slices} slices | {name} | {median * 1e3:.0f} ms ({spread}) | {median / base:.3f} |"
            )
    if not dist.get_rank():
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
