"""The task that the doctor trains and kills: a small model with each kind of layer that it checks."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from onward.run.callback import Callback
from onward.run.run import Run
from onward.trainer.task import Task

_WORDS, _WIDTH = 50, 64


class _Model(nn.Module):
    """Predicts a token from those around it."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(_WORDS, _WIDTH)
        self.convolve = nn.Conv1d(_WIDTH, _WIDTH, 3, padding=1)
        self.lstm = nn.LSTM(_WIDTH, _WIDTH, 2, batch_first=True, dropout=0.1)
        self.attend = nn.TransformerEncoderLayer(_WIDTH, 1, 2 * _WIDTH, batch_first=True)
        self.read = nn.Linear(_WIDTH, _WORDS)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.convolve(self.embed(tokens).transpose(1, 2)).transpose(1, 2)
        scores: Tensor = self.read(self.attend(self.lstm(hidden)[0]))
        return scores


@dataclass
class _Kill(Callback):
    """Sends SIGKILL to its own process."""

    at: int | None

    def on_step_end(self, run: Run) -> None:
        if run.step == self.at:
            os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Tokens(Task):
    """Learns random tokens by heart."""

    kill_at: int | None = field(default=None, metadata={"operational": True})
    defaults: ClassVar[Any] = {
        "batch_size": 4,
        "slices": 2,
        "threads": 1,
        "optimizer": {"clip": 1.0},
        "log": {"every": 1},
    }

    def model(self) -> nn.Module:
        return _Model()

    def data(self, split: str) -> Tensor | None:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(_WORDS, (20, 160), generator=generator) if split == "train" else None

    def loss(self, model: Any, batch: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(batch).flatten(0, 1).float(), batch.roll(1, 1).flatten())

    def callbacks(self) -> Sequence[Callback]:
        return [_Kill(self.kill_at)]
