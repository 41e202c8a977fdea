"""In the manner of PyTorch's MNIST and ImageNet examples: a main(), meters and a StepLR."""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import onward

best_acc1 = 0


class AverageMeter:
    """Keeps the latest value and the mean."""

    def __init__(self, name):
        self.name = name
        self.val = self.avg = self.sum = self.count = 0

    def update(self, val, n=1):
        self.val = val
        self.sum += val * n
        self.count += n
        self.avg = self.sum / self.count


class ProgressMeter:
    """Prints meters."""

    def __init__(self, meters, prefix):
        self.meters = meters
        self.prefix = prefix

    def display(self, batch):
        print(self.prefix, batch, *(f"{meter.name} {meter.avg:.3f}" for meter in self.meters))


def accuracy(output, target):
    return (output.argmax(1) == target).float().mean() * 100


def train(run, dataset, model, criterion, optimizer, epoch):
    batch_time, data_time = AverageMeter("Time"), AverageMeter("Data")
    losses, top1 = AverageMeter("Loss"), AverageMeter("Acc@1")
    progress = ProgressMeter([batch_time, data_time, losses, top1], prefix=f"Epoch: [{epoch}]")
    model.train()
    end = time.time()
    for i, (images, target) in enumerate(run.batches(dataset, batch_size=8)):
        data_time.update(time.time() - end)
        output = model(images)
        loss = criterion(output, target)
        losses.update(loss.item(), len(images))
        top1.update(accuracy(output, target), len(images))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=losses.avg)
        batch_time.update(time.time() - end)
        end = time.time()
        if i % 3 == 0:
            progress.display(i + 1)
    return top1.avg


@torch.no_grad()
def validate(loader, model):
    top1 = AverageMeter("Acc@1")
    model.eval()
    for images, target in loader:
        top1.update(accuracy(model(images), target), len(images))
    return top1.avg


def main():
    global best_acc1
    torch.manual_seed(1)
    labels = torch.randint(3, (92,))
    images = torch.randn(92, 1, 6, 6) + labels.view(-1, 1, 1, 1) / 3
    train_dataset = TensorDataset(images[:60], labels[:60])
    val_loader = DataLoader(TensorDataset(images[60:], labels[60:]), batch_size=16)
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.25), nn.Flatten(), nn.Linear(64, 3)
    )
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)

    with onward.Run(sys.argv[1], model=model, optimizer=optimizer, save_every=5) as run:
        for epoch in run.epochs(5):
            train_acc1 = train(run, train_dataset, model, criterion, optimizer, epoch)
            acc1 = validate(val_loader, model)
            scheduler.step()
            run.log("valid", acc1=acc1, train_acc1=train_acc1)
            if acc1 > best_acc1:
                run.keep("best")
            best_acc1 = max(acc1, best_acc1)
    print("final:", float(best_acc1), scheduler.get_last_lr())


if __name__ == "__main__":
    main()
