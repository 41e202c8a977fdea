"""Stops early, with the patience and the best weights in local variables."""

import copy
import math
import sys

import torch
from torch import nn

import onward


def fit(model, train, valid, patience=3):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    best_loss, best_epoch, best_weights, bad_epochs = math.inf, None, None, 0
    with onward.Run(sys.argv[1], model=model, optimizer=optimizer, save_every=5) as run:
        for epoch in run.epochs(50):
            for rows in run.batches(train, batch_size=4):
                loss = nn.functional.mse_loss(model(rows[:, 1:]), rows[:, :1])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log(loss=loss)
            valid_loss = nn.functional.mse_loss(model(valid[:, 1:]), valid[:, :1]).item()
            run.log("valid", loss=valid_loss, bad_epochs=bad_epochs)
            if valid_loss < best_loss:
                best_loss, best_epoch, bad_epochs = valid_loss, epoch, 0
                best_weights = copy.deepcopy(model.state_dict())
            else:
                bad_epochs += 1
            if bad_epochs == patience:
                run.finish()
                break
    model.load_state_dict(best_weights)
    return best_epoch, best_loss


torch.manual_seed(0)
points = torch.randn(64, 7)  # noise, so that the net soon learns it by heart
net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
print("final:", *fit(net, points[:32], points[32:]), net[2].weight.tolist())
