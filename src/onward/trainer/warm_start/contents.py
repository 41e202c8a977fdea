"""Reads a run, a safetensors file or a `torch.save` file into one form, `Contents`.

A tensor is read only when it is asked for, and no code in a file is run.
"""

import json
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from onward.checkpoint.codec.values import Decoder, memory_key
from onward.checkpoint.manifest import DTYPES
from onward.checkpoint.reading import Checkpoint, pick
from onward.checkpoint.tensor_files import raw_bytes, read_into, read_tensor
from onward.checkpoint.weights import EMA, stored_weights
from onward.errors import DamageError, OnwardError
from onward.storage.folder import Folder

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_TYPES = {stored: getattr(torch, name) for name, (stored, _) in DTYPES.items()}
_WEIGHT_KEYS = (
    "state_dict",
    "model_state_dict",
    "model",
    "model_state",
    "module",
    "net",
    "network",
    "weights",
)
_STEP_KEYS = ("global_step", "step", "steps", "iter_num", "iteration", "iter", "num_updates")
_MAX_DEPTH = 3


class Weight(NamedTuple):
    """One tensor of a source, not yet read."""

    shape: tuple[int, ...]
    identity: Hashable
    """Equal for the names of a tied weight."""
    read: Callable[[], Tensor]
    left_out: str | None = None
    """The checksum of a frozen tensor that its run did not store."""


class Slot(NamedTuple):
    """One parameter's place in a saved optimizer."""

    name: str | None
    shape: tuple[int, ...] | None
    read: Callable[[], dict[str, Any]] | None
    """None for a parameter that never had a gradient."""


@dataclass
class Contents:
    """What one source holds: its weights, and its step and optimizer state if it has them."""

    label: str
    weights: dict[str, Weight]
    step: int | None = None
    groups: list[list[Slot]] = field(default_factory=list)
    """The parameter groups of all saved optimizers."""
    close: Callable[[], object] = lambda: None


def unreadable(place: object, fault: object) -> DamageError:
    return DamageError(f"{place} is damaged, or not what its name says ({fault})")


@contextmanager
def reading(source: str) -> Iterator[None]:
    """Turn damage or a read error into a message about `init.from`."""
    try:
        yield
    except DamageError as error:
        raise DamageError(
            f"init.from: {error}.\nCopy or download it again. Of a run, `onward check` lists the whole "
            "checkpoints; choose one with init.checkpoint."
        ) from None
    except OSError as error:
        raise OnwardError(f"init.from is {source}, which cannot be read: {error}.") from None


def run_contents(folder: Folder, which: str | None, with_state: bool) -> Contents:
    """Read one checkpoint of an Onward run."""
    # The optimizer's state belongs to the weights that were trained, and not to their average.
    checkpoint = pick(folder, which or ("last" if with_state else None), "all" if with_state else "weights")
    objects = checkpoint.manifest.objects
    if not (modules := [name for name, stored in objects.items() if stored.kind == "module"]):
        raise OnwardError(f"init.from is {folder}, which tracks no module, so it has no weights to give.")
    weights, keys, label = {}, {}, str(folder)
    for module in modules:
        # An own loop's further models are named as an nn.ModuleDict would name them.
        prefix = "" if module == "model" or len(modules) == 1 else f"{module}."
        for key, (owner, name, entry) in stored_weights(checkpoint, module, not with_state).items():
            read = partial(read_tensor, checkpoint, owner, name)
            left_out = entry.checksum if entry.is_left_out and not checkpoint.frozen_holder else None
            weights[prefix + key] = Weight(tuple(entry.shape), (owner, name), read, left_out)
            keys[f"{module}.{key}"] = prefix + key
            label = f"the moving average of {folder}" if owner == EMA else label
    groups = [
        [
            Slot(keys[name], None, partial(_parameter_state, checkpoint, owner, node))
            for name, node in stored.state["state"].items()
            if name in keys
        ]
        for owner, stored in objects.items()
        if isinstance(stored.state, dict) and stored.state.keys() >= {"groups", "state", "shared_state"}
    ]
    return Contents(label, weights, checkpoint.step, groups, checkpoint.close)


def decode(checkpoint: Checkpoint, owner: str, node: Any) -> Any:
    """Decode a part of the state of a checkpoint's object `owner`, and read its tensors."""
    tensors = checkpoint.manifest.objects[owner].tensors
    return Decoder(tensors, partial(read_into, checkpoint, owner)).decode(node)


def _parameter_state(checkpoint: Checkpoint, owner: str, node: Any) -> dict[str, Any]:
    return {key: value for key, value in decode(checkpoint, owner, node).items() if value is not None}


def safetensors_weights(file: BinaryIO, size: int, place: str) -> dict[str, Weight]:
    """Read a safetensors header, for loading a tensor at a time. The library cannot do that from a bucket."""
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
                read = partial(_read_tensor_at, file, start + begin, dtype, shape, place)
                weights[name] = Weight(shape, name, read)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise unreadable(place, f"its header has a {type(error).__name__}: {error}") from None
    return weights


def _read_tensor_at(file: Any, offset: int, dtype: torch.dtype, shape: tuple[int, ...], place: str) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    file.seek(offset)
    if file.readinto(raw_bytes(tensor)) != tensor.nbytes:
        raise unreadable(place, "it became shorter while it was read")
    return tensor


def torch_contents(folder: Folder, name: str) -> Contents:
    """Read what `torch.save` wrote for a plain script or for Lightning."""
    place = folder.where(name)
    saved = _torch_load(folder, name)
    if not isinstance(saved, Mapping) or not (tensors := _weights_in(saved)):
        found = ", ".join(map(str, list(saved)[:12])) if isinstance(saved, Mapping) else type(saved).__name__
        raise OnwardError(
            f"{place} holds no weights (found: {found or 'nothing'}). Save model.state_dict() by itself, "
            'or under the key "model".'
        )
    weights = {
        key: Weight(tuple(tensor.shape), key if tensor.is_sparse else memory_key(tensor), tensor.detach)
        for key, tensor in tensors.items()
    }
    try:
        optimizers = list(_optimizers_in(saved))
        groups = [_slots(group, own["state"]) for own in optimizers for group in own["param_groups"]]
        return Contents(place, weights, _step(saved, optimizers), groups)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError):
        return Contents(place, weights)  # an optimizer with a layout of its own does not spoil the weights


def _torch_load(folder: Folder, name: str) -> Any:
    place, path = folder.where(name), folder.root / name
    with folder.open(name) as file, warnings.catch_warnings(action="ignore"):
        try:
            if is_zip := zipfile.is_zipfile(file):
                _verify_zip(file)
            file.seek(0)
            can_map = is_zip and "://" not in place
            source: Any = path if can_map else file
            return torch.load(source, map_location="cpu", weights_only=True, mmap=can_map)
        except OnwardError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            if not (foreign := re.search(r"GLOBAL ([\w.]+)|TorchScript", str(error))):
                raise unreadable(place, f"reading it gives a {type(error).__name__}") from None
    raise OnwardError(
        f"{place} holds {foreign[1] or foreign[0]}, and to load that could run code from the file. Onward "
        "reads only tensors and plain values. If you trust the file, load it yourself with "
        "torch.load(path, weights_only=False), and save the model's state_dict() again; for init.state, "
        'save {"model": ..., "optimizer": ..., "step": ...}.'
    )


def _verify_zip(file: Any) -> None:
    """Verify the archive's checksums. torch does not, and may have been told to write none."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            with archive.open(member) as stream:
                while member.CRC and stream.read(2**20):
                    pass


def _weights_in(saved: Mapping[Any, Any], depth: int = 0) -> dict[str, Tensor]:
    parts = {str(key): value for key, value in saved.items() if isinstance(value, Mapping)}
    if depth < _MAX_DEPTH:
        for key in _WEIGHT_KEYS:
            if key in parts and (found := _weights_in(parts[key], depth + 1)):
                return found
    found = {str(key): value for key, value in saved.items() if isinstance(value, Tensor)}
    for key, part in parts.items():  # several models, as an nn.ModuleDict would name them
        if depth < _MAX_DEPTH and not _is_optimizer(part):
            found |= {f"{key}.{name}": tensor for name, tensor in _weights_in(part, depth + 1).items()}
    return found


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, Mapping) and "state" in value and "param_groups" in value


def _optimizers_in(value: Any, depth: int = 0) -> Iterator[Any]:
    if _is_optimizer(value):
        yield value
    elif depth < _MAX_DEPTH and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _optimizers_in(item, depth + 1)


def _slots(group: Any, states: Any) -> list[Slot]:
    slots = []
    names = group.get("param_names") or [None] * len(group["params"])
    for position, name in zip(group["params"], names, strict=True):
        state = {key: value for key, value in states.get(position, {}).items() if value is not None}
        # Broadcast, because Adafactor keeps a row and a column.
        shapes = [value.shape for value in state.values() if isinstance(value, Tensor)]
        shape = tuple(torch.broadcast_shapes(*shapes)) if shapes else None
        slots.append(Slot(name, shape, partial(dict, state) if state else None))
    return slots


def _step(saved: Mapping[Any, Any], optimizers: list[Any]) -> int | None:
    counted = [int(state["step"]) for own in optimizers for state in own["state"].values() if "step" in state]
    if "optimizer_states" in saved and len(optimizers) > 1:  # Lightning adds up the steps of all of them
        return max(counted, default=saved["global_step"] // len(optimizers))
    for key in _STEP_KEYS:
        value = saved.get(key)
        value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        if type(value) is int and value >= 0:
            return value
    return max(counted, default=None)
