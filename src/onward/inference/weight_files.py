"""Weights that are read only when asked for, so that a model of any size can pass from file to file."""

from collections.abc import Callable, Mapping
from typing import IO, NamedTuple

import torch
from torch import Tensor

from onward.checkpoint.manifest import DTYPES
from onward.checkpoint.tensor_files import header_for, raw_bytes


class Weight(NamedTuple):
    dtype: str
    shape: list[int]
    read: Callable[[], Tensor]
    """May give a wider type than `dtype`, so that an average is rounded only once."""

    def value(self) -> Tensor:
        return self.read().to(dtype=getattr(torch, self.dtype))


def write_weights(file: IO[bytes], weights: Mapping[str, Weight]) -> None:
    """As safetensors, with one tensor in memory at a time."""
    # Wider types come first, so that every tensor is aligned.
    in_order = sorted(weights.items(), key=lambda item: -DTYPES[item[1].dtype][1])
    file.write(header_for({key: (weight.dtype, weight.shape) for key, weight in in_order}))
    for _, weight in in_order:
        file.write(raw_bytes(weight.value()))
