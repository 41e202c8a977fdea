"""Reads a safetensors file a tensor at a time. The library cannot do that from a bucket."""

import json
import math
from functools import partial
from typing import Any, BinaryIO

import torch
from torch import Tensor

from onward.checkpoint.manifest import DTYPES
from onward.checkpoint.tensor_files import raw_bytes
from onward.trainer.warm_start.contents import Weight, unreadable

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_TYPES = {stored: getattr(torch, name) for name, (stored, _) in DTYPES.items()}


def safetensors_weights(file: BinaryIO, size: int, place: str) -> dict[str, Weight]:
    start = 8 + int.from_bytes(file.read(8), "little")
    if start > min(size, _MAX_HEADER_BYTES):
        raise unreadable(place, "it has no safetensors header")
    weights = {}
    try:
        for name, entry in json.loads(file.read(start - 8)).items():
            if name != "__metadata__":
                dtype, shape = _TYPES[entry["dtype"]], tuple(entry["shape"])
                begin, end = entry["data_offsets"]
                is_sound = all(type(number) is int and number >= 0 for number in (begin, *shape))
                if not is_sound or end - begin != math.prod(shape) * dtype.itemsize or start + end > size:
                    raise unreadable(place, f"the bytes of {name} are not all there")
                read = partial(_read, file, start + begin, dtype, shape, place)
                weights[name] = Weight(shape, name, read)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise unreadable(place, f"its header has a {type(error).__name__}: {error}") from None
    return weights


def _read(file: Any, offset: int, dtype: torch.dtype, shape: tuple[int, ...], place: str) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    file.seek(offset)
    if file.readinto(raw_bytes(tensor)) != tensor.nbytes:
        raise unreadable(place, "it became shorter while it was read")
    return tensor
