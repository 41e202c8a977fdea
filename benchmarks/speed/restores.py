"""Time and memory to restore 605 MB of weights and AdamW state, in a new process, from the page cache.

Onward's time runs to the first batch, and includes every checksum. With mmap, torch leaves the moments
unread until the first step touches them.
"""

import tempfile
from functools import partial
from pathlib import Path

import torch
from measuring import device, in_turn, now, peak_megabytes, print_table, spread
from torch import nn

import onward
import onward.run.run

ROUNDS, WIDTH, LAYERS = 25, 1024, 48
STATE_MEGABYTES = 3 * 4 * LAYERS * (WIDTH + 1) * WIDTH / 1e6


def built() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).to(device())
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def with_torch(folder: str, model: nn.Module, optimizer: torch.optim.Optimizer, mmap: bool = False) -> float:
    state = torch.load(f"{folder}/state.pt", mmap=mmap)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return now()


def with_onward(folder: str, model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    with onward.Run(f"{folder}/run", model=model, optimizer=optimizer) as run:
        assert next(run.batches(steps=3)) == 2
        return now()


def measure(restore: partial[float]) -> tuple[float, float]:
    """The memory is all that the process needs beyond its libraries, the model as built included."""
    torch.optim.AdamW([torch.zeros(1, device=device(), requires_grad=True)])  # whose first use imports much
    before, parts = peak_megabytes(), built()
    began = now()
    return (restore(*parts) - began) * 1e3, peak_megabytes() - before


def prepare(folder: str) -> None:
    model, optimizer = built()
    with onward.Run(f"{folder}/run", model=model, optimizer=optimizer) as run:
        for _ in run.batches(steps=2):
            model(torch.randn(4, WIDTH, device=device())).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{folder}/state.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        prepare(scratch)
        for path in Path(scratch).rglob("*.safetensors"):  # which were written past the page cache
            path.read_bytes()
        ways = {"torch.load": with_torch, "Onward": with_onward}
        ways["torch.load, mmap=True"] = partial(with_torch, mmap=True)
        results = in_turn(
            {name: partial(measure, partial(way, scratch)) for name, way in ways.items()}, ROUNDS, True
        )
    print_table({name: [time for time, _ in own] for name, own in results.items()}, "ms", "torch.load")
    for name, own in results.items():
        print(f"{name}: peak memory {spread([peak / STATE_MEGABYTES for _, peak in own], 2)} times the state")
