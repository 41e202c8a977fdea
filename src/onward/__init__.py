"""Onward: a PyTorch training runner whose runs resume bit for bit."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onward import unseeded  # noqa: F401
from onward.errors import OnwardError

if TYPE_CHECKING:
    from onward.adapters.attach import attach
    from onward.data.files import stream
    from onward.data.mixtures import mix
    from onward.inference.opening import load
    from onward.run.callback import Callback
    from onward.run.first_draws import repeat_draws
    from onward.run.run import Run
    from onward.script_seeds import seed
    from onward.seeds import generator, now
    from onward.trainer.sharding import shard
    from onward.trainer.task import Loss, Task
    from onward.trainer.trainer import train

__all__ = [
    "Callback",
    "Loss",
    "OnwardError",
    "Run",
    "Task",
    "attach",
    "generator",
    "load",
    "mix",
    "now",
    "repeat_draws",
    "seed",
    "shard",
    "stream",
    "train",
]

# Loaded on first use, so that `onward --help` and `onward status` do not wait for torch.
_HOMES = {
    "Callback": "onward.run.callback",
    "Loss": "onward.trainer.task",
    "Run": "onward.run.run",
    "Task": "onward.trainer.task",
    "attach": "onward.adapters.attach",
    "generator": "onward.seeds",
    "load": "onward.inference.opening",
    "mix": "onward.data.mixtures",
    "now": "onward.seeds",
    "repeat_draws": "onward.run.first_draws",
    "seed": "onward.script_seeds",
    "shard": "onward.trainer.sharding",
    "stream": "onward.data.files",
    "train": "onward.trainer.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onward' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
