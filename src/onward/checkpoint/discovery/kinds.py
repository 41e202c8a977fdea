"""Sorts the values that the loop can reach into those to look into, those to pass over, and the rest."""

import gc
import random
from argparse import Namespace
from collections import UserDict, UserList
from collections.abc import Iterator
from enum import Enum
from functools import cache
from pathlib import PurePath
from sys import stdlib_module_names
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from onward.checkpoint.discovery.interpreter import wraps
from onward.checkpoint.users_code import is_users_module, package_of

ATOMS = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    PurePath,
    Enum,
    np.generic,
    np.dtype,
)
ATOMS += (torch.dtype, torch.device, torch.Size)  # type: ignore[assignment]
# What reports, connects or only holds data. Its changes are caches and handles.
_PASSED_OVER = {
    *("onward", "tqdm", "rich", "loguru", "structlog", "IPython", "ipywidgets", "matplotlib", "_pytest"),
    *("wandb", "mlflow", "tensorboard", "tensorboardX", "comet_ml", "neptune", "clearml", "aim", "optuna"),
    *("pandas", "polars", "pyarrow", "datasets", "h5py", "lmdb", "PIL", "tokenizers", "sentencepiece"),
    *("boto3", "botocore", "fsspec", "s3fs", "requests", "httpx", "psutil", "omegaconf", "hypothesis"),
}
_PASSED_OVER_MODULES = (
    *("torch.distributed", "torch._C._distributed", "torch._dynamo", "torch._ops", "torch.cuda.streams"),
    *("torch.profiler", "torch.utils.tensorboard", "torch.utils.hooks", "torch.amp.autocast_mode"),
    *("torch.autograd", "transformers.tokenization", "accelerate.state", "accelerate.tracking"),
)
_PLAIN = (SimpleNamespace, Namespace, UserDict, UserList)
_GLOBAL_GENERATORS = (torch.default_generator, np.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]
_machinery: set[type] = set()


def pass_over(*kinds: type) -> None:
    """Keep the search for state out of all objects of these classes, such as another library's trainer."""
    _machinery.update(kinds)
    _is_passed_over.cache_clear()


def is_passed_over(value: Any) -> bool:
    """Tell a file, a logger, a progress bar, a lock and the like. So too what Onward seeds or hands out."""
    if any(value is each for each in _GLOBAL_GENERATORS):
        return True
    kind: type = type(value)
    return _is_passed_over(kind) or (is_iterator(value) and wraps(value, is_onwards))


def is_onwards(value: Any) -> bool:
    return package_of(type(value).__module__) == "onward" and isinstance(value, Iterator)


def is_iterator(value: Any) -> bool:
    """Tell an iterator whose place is hidden. One of the user's own classes has it in attributes."""
    kind = type(value)
    return hasattr(kind, "__next__") and not hasattr(kind, "fileno") and not is_users_module(kind.__module__)


def is_simulator(value: Any) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("step", "reset"))


def is_remade_freely(value: Any) -> bool:
    """Tell what scripts build anew as they go, and holds no state."""
    return is_passed_over(value) or isinstance(value, DataLoader)


def trace(value: Any, depth: int = 3) -> list[Any]:
    """List what a hidden object refers to. That changes as an iterator moves on, if only by identity."""
    if isinstance(value, ATOMS):
        return [value]
    found: list[Any] = [value, len(value)] if type(value) in (list, dict) else [value]
    if hasattr(type(value), "__length_hint__") or type(value).__name__ == "count":
        found.append(value.__length_hint__() if hasattr(value, "__length_hint__") else repr(value))
    if depth and (is_iterator(value) or type(value) in (tuple, dict)):
        inner = (each for each in gc.get_referents(value)[:64] if not callable(each))
        found += [item for each in inner for item in trace(each, depth - 1)]
    return found


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, ATOMS) and repr(a) == repr(b) and bool(a == b))


@cache
def _is_passed_over(kind: type) -> bool:
    module = str(kind.__module__)
    if not _machinery.isdisjoint(kind.__mro__):
        return True
    if is_users_module(module):
        return hasattr(kind, "fileno") or any(
            package_of(base.__module__) in ("logging", "threading", "tqdm") for base in kind.__mro__
        )
    if issubclass(kind, (torch.nn.Module, torch.Tensor, *_PLAIN)):
        return False
    if package_of(module) in _PASSED_OVER or module.startswith(_PASSED_OVER_MODULES):
        return True
    if module in (
        "builtins",
        "collections",
        "itertools",
        "random",
        "array",
        "functools",
        "ctypes",
        "_ctypes",
    ):
        return False
    return package_of(module) in stdlib_module_names or any(
        base.__module__.startswith("transformers.tokenization") for base in kind.__mro__
    )
