"""A loop in a method, which calls another for each epoch."""

import sys
from collections import defaultdict

import numpy as np
import torch
from torch import nn

import onward


class Trainer:
    """Trains with mixup, and keeps an average of the weights."""

    def __init__(self, folder):
        self.data = torch.randn(32, 5)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 1))
        self.average = torch.optim.swa_utils.AveragedModel(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.05, total_steps=32)
        self.rng = np.random.default_rng(0)
        self.global_step = 0
        self.history = defaultdict(list)
        self.run = onward.Run(folder, model=self.model, optimizer=self.optimizer, save_every=5)

    def fit(self, epochs):
        for epoch in self.run.epochs(epochs):
            self.history["loss"].append(self.train_one_epoch(noise=0.1 / (epoch + 1)))

    def train_one_epoch(self, noise):
        losses = []
        for rows in self.run.batches(self.data, batch_size=4):
            share = self.rng.beta(0.4, 0.4)
            losses.append(self.train_step(share * rows + (1 - share) * rows.flip(0), noise))
        return float(np.mean(losses))

    def train_step(self, rows, noise):
        inputs = rows[:, 1:] + noise * torch.randn(len(rows), 4)
        loss = nn.functional.mse_loss(self.model(inputs), rows[:, :1])
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.global_step += 1
        if self.global_step % 2 == 0:
            self.average.update_parameters(self.model)
        self.run.log(loss=loss)
        return loss.item()


torch.manual_seed(0)
trainer = Trainer(sys.argv[1])
trainer.fit(4)
print(
    "final:", trainer.global_step, dict(trainer.history), [p.tolist() for p in trainer.average.parameters()]
)
