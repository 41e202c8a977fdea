"""Fills a new model from its sources."""

from collections.abc import Sequence
from dataclasses import dataclass

from safetensors.torch import load_file
from torch import nn
from torch.optim import Optimizer

from onward.training.warm_start.settings import InitSettings


@dataclass
class WarmStart:
    report: str
    step: int = 0

    def give_state(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Called once the model is on its device, or sharded, and the optimizers are built."""


def warm_start(model: nn.Module, sources: Sequence[InitSettings]) -> WarmStart:
    for source in sources:
        model.load_state_dict(load_file(source.source))
    return WarmStart(f"Starting from {', '.join(source.source for source in sources)}.")
