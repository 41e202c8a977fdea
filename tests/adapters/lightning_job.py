"""A Lightning script with most of what such scripts have. The variable JOB holds its options, as JSON."""

import json
import os
import pickle
import random
import signal
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchmetrics import MeanMetric

import onward
from internals import note_runs, settle
from processes import die, rank

JOB = json.loads(os.environ.get("JOB", "{}"))
L = import_module(JOB.get("package", "lightning.pytorch"))
RUNS = note_runs()


def reach(place, epoch, index):
    """Where JOB's "kill" or "stop" names this place, the last process gets that signal."""
    if rank() == JOB.get("processes", 1) - 1:
        if JOB.get("kill") == [place, epoch, index]:
            for run in RUNS:
                settle(run)
            die()
        if JOB.get("stop") == [place, epoch, index]:
            os.kill(os.getpid(), signal.SIGTERM)


def die_inside_a_save():
    replace = os.replace
    os.replace = lambda old, new: die() if Path(new).name == "manifest.json" else replace(old, new)


class Noisy(Dataset):
    def __init__(self, size):
        self.size, self.noise = size, 0.1

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = torch.randn(3) + random.random() + np.random.rand()
        return torch.tensor([index, index % 3, 1.0]) / self.size + self.noise * noise


class Stream(IterableDataset):
    def __iter__(self):
        return (index + 0.1 * torch.randn(3) for index in range(JOB["stream"]))


class Data(L.LightningDataModule):
    def train_dataloader(self):
        if "stream" in JOB:
            return DataLoader(Stream(), 4)
        return DataLoader(Noisy(28 * JOB.get("processes", 1)), 4, shuffle=True)

    def val_dataloader(self):
        workers = JOB.get("workers", 0)
        return DataLoader(Noisy(16), 4, num_workers=workers, persistent_workers=workers > 0)

    def test_dataloader(self):
        return DataLoader(torch.ones(4, 3), 4)


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(2, 2).requires_grad_(False)
        self.head = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.train_mean, self.valid_mean = MeanMetric(), MeanMetric()
        self.seen, self.losses = 0, []

    def loss(self, batch):
        return (self.head(self.base(batch[:, :2])) - batch[:, 2:]).square().mean()

    def training_step(self, batch, index):
        reach("train", self.current_epoch, index)
        self.seen += len(batch)
        loss = self.loss(batch) * (1 + self.seen / 100)
        self.losses.append(loss.detach())
        self.train_mean(loss)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("mean", self.train_mean, on_epoch=True)
        return loss

    def on_train_epoch_start(self):
        if self.current_epoch == JOB.get("new_optimizer_at"):
            self.trainer.strategy.setup_optimizers(self.trainer)

    def on_train_epoch_end(self):
        self.log("median", torch.stack(self.losses).median())
        self.losses.clear()

    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            reach("valid", self.current_epoch, index)
        self.valid_mean.update(loss := self.loss(batch))
        self.log_dict({"val_loss": loss, "val_mean": self.valid_mean}, sync_dist=True)

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer, schedulers = torch.optim.AdamW(self.head.parameters(), 0.05), torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.9)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.98), "interval": "step"},
            {"scheduler": schedulers.StepLR(optimizer, 2, 0.5)},
            {"scheduler": plateau, "monitor": "val_loss", "strict": False},
        ]


class Adversarial(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(2, 3), nn.Sequential(nn.Dropout(0.1), nn.Linear(3, 1))

    def training_step(self, batch, index):
        reach("train", self.current_epoch, index)
        for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
            self.toggle_optimizer(optimizer)
            loss = sign * (self.critic(self.generator(torch.randn(4, 2))) - self.critic(batch)).tanh().mean()
            self.manual_backward(loss)
            if sign > 0 or index % 2:  # the generator's gradients wait for the next batch
                optimizer.step()
                optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
        self.log("loss", loss, on_epoch=True)

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(each.parameters(), 0.05) for each in (self.generator, self.critic)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.5)]


class Curriculum(L.Callback):
    """Has a plain counter, and changes a data set that only the trainer holds."""

    def __init__(self):
        self.batches = 0

    def on_train_batch_end(self, trainer, *_):
        self.batches += 1
        if JOB.get("kill") == ["onward save", self.batches]:
            settle(RUNS[0])
            die_inside_a_save()

    def on_train_epoch_end(self, trainer, _):
        if "stream" not in JOB:
            trainer.train_dataloader.dataset.noise += self.batches / 1000


class Late(L.Callback):
    """Has no state until the second epoch."""

    def __init__(self):
        self.began_at = None

    def on_train_epoch_end(self, trainer, _):
        self.began_at = self.began_at or trainer.global_step

    def state_dict(self):
        return {"began_at": self.began_at} if self.began_at else {}

    def load_state_dict(self, state):
        self.began_at = state["began_at"]

    def on_sanity_check_start(self, trainer, _):
        if JOB.get("workers"):
            pickle.dumps(trainer)  # as for a spawned worker whose collate_fn is a method of the data module


class Unfreezing(L.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.base)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.base, optimizer)


class Tearing(L.plugins.TorchCheckpointIO):
    """Dies with a checkpoint half written, as Lightning can where TMPDIR is on another file system."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, path, storage_options)
        if JOB.get("kill") == ["lightning save", checkpoint["epoch"], Path(path).name[:4]]:
            os.truncate(path, os.path.getsize(path) // 2)
            die()


def main():
    if JOB.get("seeded", True):
        L.seed_everything(3)
    model = Adversarial() if JOB.get("gan") else Regression()
    callbacks = [Curriculum(), Late(), L.callbacks.LearningRateMonitor()]
    if not JOB.get("gan"):
        callbacks.append(L.callbacks.EarlyStopping("val_loss", **JOB.get("stopping", {"patience": 99})))
        saving = {"monitor": "val_loss", "save_top_k": 2, "save_last": True} | JOB.get("saving", {})
        callbacks.append(L.callbacks.ModelCheckpoint(**saving))
    if JOB.get("fine_tuning"):
        average = L.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.8))
        callbacks += [Unfreezing(), average, L.callbacks.GradientAccumulationScheduler({1: 3})]
    settings = {"max_epochs": 3, "log_every_n_steps": 1, "enable_model_summary": False}
    settings |= {"devices": JOB.get("processes", 1), "enable_progress_bar": False, **JOB.get("trainer", {})}
    trainer = L.Trainer(callbacks=callbacks, plugins=[Tearing()], logger=L.loggers.CSVLogger("."), **settings)
    if JOB.get("attached", True):
        onward.attach(trainer, "run", save_every=JOB.get("save_every", 3))
    trainer.fit(model, Data(), ckpt_path=JOB.get("ckpt_path"))

    result = {
        "weights": {name: value.numpy().tobytes().hex() for name, value in model.state_dict().items()},
        "progress": [trainer.current_epoch, trainer.global_step, callbacks[0].batches, callbacks[1].began_at],
        "metrics": {name: value.item() for name, value in trainer.callback_metrics.items()},
        "best": os.path.relpath(trainer.checkpoint_callback.best_model_path),
    }
    if JOB.get("tested"):
        result["test"] = trainer.test(ckpt_path="best", datamodule=Data(), verbose=False)
    Path(f"result-{rank()}.json").write_text(json.dumps(result))


main()
