"""A notebook of two cells: the set-up, and the training."""

# %%
import sys

import torch
from torch import nn

import onward

torch.manual_seed(0)
points = torch.randn(32, 5)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
history, seen = [], 0

# %%
run = onward.Run(sys.argv[1], model=model, optimizer=optimizer, save_every=5)
smoothed = 0.0
for _epoch in run.epochs(4):
    for i, rows in enumerate(run.batches(points, batch_size=4)):
        loss = nn.functional.mse_loss(model(rows[:, 1:]), rows[:, :1])
        seen += len(rows)
        (loss * min(1, seen / 100)).backward()
        if i % 2:
            optimizer.step()
            optimizer.zero_grad()
        smoothed = 0.9 * smoothed + 0.1 * loss.item()
        run.log(loss=smoothed)
    scheduler.step()
    history.append(smoothed)
print("final:", seen, history, scheduler.get_last_lr())
