"""Fits y = 2x on twenty points, of which one can be given a wrong answer."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

import onward


class Points(list):
    def describe(self, index):
        return f"row {index}\n\x1b[2J"


@dataclass
class Line(onward.Task):
    wrong: float = 14.0

    defaults: ClassVar = {"epochs": 1, "batch_size": 4, "threads": 1, "optimizer": {"clip": 0.1}}

    def model(self):
        return nn.Linear(1, 1)

    def data(self, split):
        points = Points(torch.tensor([x, self.wrong if x == 7 else 2.0 * x]) for x in range(20))
        return points if split == "train" else None

    def loss(self, model, batch):
        return (model(batch[:, :1]) - batch[:, 1:]).square().mean()


class Shrinking(Line):
    """Each forward pass writes to the weights, in validation too."""

    def model(self):
        return nn.Embedding(20, 8)

    def data(self, split):
        return None if split == "test" else torch.arange(20)

    def loss(self, model, batch):
        model.weight.detach().mul_(0.99)
        return -model(batch).sum()


class Broadcast(Line):
    def model(self):
        model = nn.LazyLinear(1)
        model.register_buffer("places", torch.arange(3.0).expand(4, 3))
        return model
