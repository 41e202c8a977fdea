"""A script that names only its model and optimizer. Onward finds the rest of its state.

python examples/careless.py [RUN_FOLDER]
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import onward

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
train, valid = random_split(TensorDataset(torch.Tensor(pixels / 16), torch.tensor(digits)), [0.8, 0.2])
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
best, seen = 0.0, 0

folder = sys.argv[1] if sys.argv[1:] else "runs/careless"
run = onward.Run(folder, model=model, optimizer=optimizer, save_every=400, threads=1)
for epoch in run.epochs(12):
    model.train()
    total_loss = 0.0
    for i, (inputs, labels) in enumerate(run.batches(train, batch_size=16)):
        noise = 0.3 / (1 + seen / 2000)
        loss = nn.functional.cross_entropy(model(inputs + noise * torch.randn_like(inputs)), labels)
        loss.backward()
        if (i + 1) % 3 == 0:  # gradients add up over three batches
            optimizer.step()
            optimizer.zero_grad()
        seen += len(labels)
        total_loss += loss.item()
    scheduler.step()

    inputs, labels = valid[:]
    accuracy = (model.eval()(inputs).argmax(dim=1) == labels).float().mean().item()
    best = max(best, accuracy)
    run.log("valid", train_loss=total_loss / (i + 1), accuracy=accuracy, best=best)
    print(f"epoch {epoch}: accuracy {accuracy:.3f}")

print(f"best accuracy {best:.3f}, after {seen} examples")
