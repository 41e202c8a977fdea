"""Your own model, data and loss under Onward's trainer: telling three spirals apart.

python examples/own_task.py [RUN_FOLDER]
onward train examples/own_task.py:Spirals task.width=128 dir=runs/wide
"""

import math
import sys
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn
from torch.utils.data import TensorDataset

import onward

ARMS = 3


@dataclass
class Spirals(onward.Task):
    width: int = 64
    noise: float = 0.03

    defaults: ClassVar = {
        "epochs": 15,
        "batch_size": 64,
        "optimizer": {"lr": 0.02},
        "schedule": {"name": "cosine", "warmup": 10},
        "eval": {"best": "accuracy"},
    }

    def model(self):
        hidden = [nn.Linear(2, self.width), nn.GELU(), nn.Linear(self.width, self.width), nn.GELU()]
        return nn.Sequential(*hidden, nn.Dropout(0.1), nn.Linear(self.width, ARMS))

    def data(self, split):
        size = 1000 if split == "train" else 200
        generator = onward.generator("spirals", split)  # the global ones start alike for every split
        arm = torch.randint(ARMS, (size,), generator=generator)
        radius = 0.2 + torch.rand(size, generator=generator)
        points = torch.view_as_real(torch.polar(radius, 2 * math.pi * (radius + arm / ARMS)))
        return TensorDataset(points + self.noise * torch.randn(size, 2, generator=generator), arm)

    def loss(self, model, batch):
        points, arm = batch
        logits = model(points)
        return onward.Loss(
            {"loss": nn.functional.cross_entropy(logits, arm, reduction="sum")},
            log={"accuracy": (logits.argmax(dim=1) == arm).float().mean()},
        )


if __name__ == "__main__":
    result = onward.train(Spirals(), dir=sys.argv[1] if sys.argv[1:] else "runs/spirals")
    print(f"test accuracy {result.scores['test']['accuracy']:.3f}")
