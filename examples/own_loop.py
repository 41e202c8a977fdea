"""Your own training loop, made to resume exactly. Kill it at any moment and start it again.

python examples/own_loop.py [RUN_FOLDER]
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import onward


def main(folder: str = "runs/own-loop") -> None:
    onward.seed(0)  # before the split and the model, so that every start makes the same ones
    pixels, digits = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits))
    train, valid = random_split(data, [0.8, 0.2])

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    with onward.Run(folder, model=model, optimizer=optimizer, scheduler=scheduler, save_every=50) as run:
        for epoch in run.epochs(10):
            model.train()
            for inputs, labels in run.batches(train, batch_size=64):
                loss = nn.functional.cross_entropy(model(inputs), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log(loss=loss)
            scheduler.step()

            score = accuracy(model, *valid[:])
            run.log("valid", accuracy=score)
            print(f"epoch {epoch}: accuracy {score:.3f}")
            if score > run.state.get("best", 0):  # a plain variable would start again after a kill
                run.state["best"] = score
                run.keep("best")


@torch.no_grad()
def accuracy(model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> float:
    return (model.eval()(inputs).argmax(dim=1) == labels).float().mean().item()


if __name__ == "__main__":
    main(*sys.argv[1:])
