"""A small own loop, for tests of what happens around it."""

import torch
from torch import nn

import internals
import onward
from processes import die


def parts(seed=0):
    onward.seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 1))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def rows(size=20):
    return torch.arange(size * 3.0).reshape(size, 3).sin()


def learn(run, objects, batch):
    loss = objects["model"](batch).square().mean()
    objects["optimizer"].zero_grad()
    loss.backward()
    objects["optimizer"].step()
    run.log(loss=loss)


def train(folder, steps=12, in_step=None, kill_at=None, data=None, batch_size=4, workers=0, **options):
    """`in_step(run, objects)` runs at the end of each step. `kill_at` is a step, counted from 1."""
    objects = parts()
    with onward.Run(folder, **{"save_every": 3, "threads": 1} | options, **objects) as run:
        for batch in run.batches(rows() if data is None else data, batch_size, steps=steps, workers=workers):
            learn(run, objects, batch)
            if in_step:
                in_step(run, objects)
            if run.step + 1 == kill_at:
                internals.settle(run)
                die()
    return objects
