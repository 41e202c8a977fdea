"""Step time of a small Transformer, alone and under Onward, and the time that a save takes from training.

python benchmarks/speed/transformer.py

It needs no data and only Onward's own dependencies, so `make gpu` runs it on any machine. A GPU trains
19 million parameters in bf16, and a CPU a model that is only large enough to try this script.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from measuring import device, in_turn, print_table, timing_steps
from torch import nn

import onward

ROUNDS, WARM_UP, STEPS, SAVE_EVERY = 3, 20, 100, 50
WIDTH, LAYERS, BATCH, LENGTH = (512, 6, 16, 512) if device() == "cuda" else (64, 1, 2, 16)
PRECISION = "bf16" if device() == "cuda" else "fp32"


class Tokens(onward.Task):
    def model(self) -> nn.Module:
        layers = (
            nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, batch_first=True) for _ in range(LAYERS)
        )
        return nn.Sequential(nn.Embedding(256, WIDTH), *layers, nn.Linear(WIDTH, 256))

    def data(self, split: str) -> Any:
        return torch.randint(256, (BATCH * (WARM_UP + STEPS), LENGTH)) if split == "train" else None

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch).flatten(0, 1).float(), batch.roll(1, 1).flatten())


def learn(model: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    with torch.autocast(device(), torch.bfloat16, enabled=PRECISION == "bf16"):
        loss = Tokens().loss(model, batch.to(device()))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def built() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = Tokens().model().to(device())
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def bare_loop(_folder: str) -> None:
    model, optimizer = built()
    for batch in Tokens().data("train").split(BATCH):
        learn(model, optimizer, batch)


def own_loop(folder: str, **options: Any) -> None:
    model, optimizer = built()
    with onward.Run(folder, model=model, optimizer=optimizer, **options) as run:
        for batch in run.batches(Tokens().data("train"), BATCH, epochs=1):
            learn(model, optimizer, batch)


def trainer(folder: str, **settings: Any) -> None:
    onward.train(Tokens(), dir=folder, epochs=1, batch_size=BATCH, precision=PRECISION, **settings)


def milliseconds_a_step(train: Callable[[str], None]) -> float:
    with tempfile.TemporaryDirectory() as folder, timing_steps(WARM_UP, WARM_UP + STEPS) as times:
        train(folder)
    return (times[1] - times[0]) / STEPS * 1e3


if __name__ == "__main__":
    ways = {
        "a bare loop": bare_loop,
        "own loop, deterministic=False": partial(own_loop, deterministic=False),
        "own loop": own_loop,
        f"own loop, saving every {SAVE_EVERY} steps": partial(own_loop, save_every=SAVE_EVERY),
        "trainer": trainer,
    }
    print(f"{torch.cuda.get_device_name() if device() == 'cuda' else 'CPU'}, {PRECISION}\n")
    results = in_turn({name: partial(milliseconds_a_step, way) for name, way in ways.items()}, ROUNDS)
    print_table(results, "ms a step", "a bare loop", 1)
