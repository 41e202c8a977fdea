"""Refuses, by name, the set-ups whose resume would not be exact."""

import inspect
import signal
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from onward import OnwardError
from onward.adapters.lightning.internals import Internals, package_of

_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy")


def require_supported_trainer(trainer: Any) -> None:
    """Check what is known as soon as the trainer has been built."""
    package = package_of(trainer)
    if not (version := package.__version__).startswith("2."):
        _refuse(f"Lightning {version}", "Install Lightning 2.6")
    strategy = trainer.strategy
    kind = next(each for each in type(strategy).__mro__ if each.__module__.startswith(package.__name__))
    if kind.__name__ not in _STRATEGIES:
        _refuse(type(strategy).__name__, 'Use one device, or strategy="ddp"')
    if (method := Internals(trainer).start_method) != "popen":
        _refuse(f'a strategy that starts its processes by "{method}"', 'Use strategy="ddp" in a script')


def require_supported_fit(inside: Internals) -> None:
    """Check what needs the module, its callbacks and its data."""
    trainer, callbacks = inside.trainer, inside.package.callbacks
    for callback in trainer.callbacks:
        if isinstance(callback, callbacks.Timer) and callback.time_remaining() is not None:
            _refuse("max_time or a Timer", 'Give attach() a time_limit, such as "4h"')
        if isinstance(callback, callbacks.StochasticWeightAveraging):
            _refuse("StochasticWeightAveraging, which changes the loop", "Use WeightAveraging")
    if inside.validates_by_the_clock:
        _refuse("a val_check_interval that is a time", "Give it in batches")
    if trainer.reload_dataloaders_every_n_epochs > 1:
        _refuse("reload_dataloaders_every_n_epochs above 1", "Set it to 1")
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        _refuse("a training_step that takes dataloader_iter", "Let it take a batch")
    if inside.slurm and inside.slurm.requeue_signal != signal.SIGUSR1:
        _refuse(
            f"requeue_signal={signal.Signals(inside.slurm.requeue_signal).name}", "Have SLURM send SIGUSR1"
        )


def checked_loader(trainer: Any) -> Any:
    """Give the one training loader."""
    loader = trainer.train_dataloader
    if isinstance(loader, list | tuple | dict):
        _refuse("several training loaders", "Give one DataLoader, over a ConcatDataset or onward.mix()")
    if not isinstance(loader, DataLoader):
        _refuse(f"training data in a {type(loader).__name__}", "Give a DataLoader")
    return loader


def _refuse(what: str, cure: str) -> NoReturn:
    raise OnwardError(f"onward.attach() cannot resume exactly with {what}. {cure}.")
