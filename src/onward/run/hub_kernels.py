"""Keeps a transformers model on torch's own kernels.

By default it takes kernels from the Hub, and chooses them anew at each call of `train()` or `eval()`.
No checkpoint holds that choice, so a resumed run would compute with others than an undisturbed one.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn


def drop_hub_kernels(models: Iterable[nn.Module]) -> None:
    for model in models:
        module: Any
        for module in model.modules():
            if hasattr(type(module), "set_use_kernels") and module.use_kernels:
                module.use_kernels = False
