"""A task that trains in milliseconds, with dropout, batch norm and noisy data, and ways to disturb it."""

import os
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn

import internals
import onward
from processes import call, die
from runs import checkpoint

SIZES = {"train": 54, "valid": 20, "test": 12}
STEPS_AN_EPOCH = 7
OPERATIONAL = {"operational": True}


class Points:
    def __init__(self, split, edition):
        self.size = SIZES[split]
        self.fingerprint = f"{split} {edition}"
        self.inputs = torch.randn(self.size, 4, generator=onward.generator(split, edition))

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        point = self.inputs[index]
        return point + torch.randn(4) / 10, point[:3].argmax(), index


@dataclass
class Toy(onward.Task):
    width: int = 8
    frozen: bool = False
    peak: int = 14
    """The step at which the score `closeness` is highest."""
    editions: dict[str, int | None] = field(default_factory=dict, metadata=OPERATIONAL)
    """Another number gives a split other contents. None removes it."""

    defaults: ClassVar = {
        "seed": 0,
        "epochs": 4,
        "batch_size": 8,
        "threads": 1,
        "optimizer": {"lr": 0.02, "clip": 1.0},
        "schedule": {"warmup": 5},
        "eval": {"best": "closeness"},
        "checkpoint": {"every": 3},
        "log": {"every": 4},
    }

    def model(self):
        layers = [nn.Linear(4, self.width), nn.BatchNorm1d(self.width), nn.Dropout(0.3)]
        layers[0].requires_grad_(not self.frozen)
        return nn.Sequential(*layers, nn.Linear(self.width, 3))

    def data(self, split):
        edition = self.editions.get(split, 0)
        return None if edition is None else Points(split, edition)

    def loss(self, model, batch):
        inputs, labels, ids = batch
        disturb("step" if model.training else "score", onward.now().step + model.training)
        loss = nn.functional.cross_entropy(model(inputs).float(), labels, reduction="sum")
        return onward.Loss({"loss": loss}, log={"ids": ids.tolist()})

    def metrics(self, outputs):
        return {"closeness": -abs(onward.now().step - self.peak)}

    def export(self, folder):
        (folder / "notes").mkdir()
        (folder / "notes" / "classes.txt").write_text("x\ny\nz\n")


_planned = {}


def disturb(*moment):
    _planned.pop(moment, lambda: None)()


def train(folder, kill_at=None, stop_at=None, task=None, **settings):
    """A moment is ("step", n), ("score", step) or ("save", step). `stop_at` sends SIGTERM."""

    def die_once_saved():
        # So that the test knows which checkpoint the next start finds, and that the log is ahead of it.
        internals.settle(runs[0])
        die()

    runs = internals.note_runs() if kill_at else []
    _planned[kill_at] = die_once_saved
    _planned[stop_at] = lambda: os.kill(os.getpid(), signal.SIGTERM)
    if kill_at and kill_at[0] == "save":
        doomed, replace = (checkpoint(folder, kill_at[1]) / "optimizer.safetensors").absolute(), os.replace
        os.replace = lambda source, target: die() if Path(target) == doomed else replace(source, target)
    result = onward.train(task or Toy(), dir=folder, **settings)
    return {"step": result.step, "scores": result.scores, "model": result.model}


def trained(folder, **options):
    """The outcome of `train` in a process of its own."""
    return call(train, folder, **options)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
