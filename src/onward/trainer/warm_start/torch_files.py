"""Reads what `torch.save` wrote for a plain script or for Lightning. Nothing in the file is run."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onward.checkpoint.codec.values import memory_key
from onward.errors import OnwardError
from onward.storage.folder import Folder
from onward.trainer.warm_start.contents import Contents, Slot, Weight, unreadable

_WEIGHTS = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "network", "weights")
_STEPS = ("global_step", "step", "steps", "iter_num", "iteration", "iter", "num_updates")
_MAX_DEPTH = 3


def torch_contents(folder: Folder, name: str) -> Contents:
    place = folder.where(name)
    saved = _load(folder, name)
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


def _load(folder: Folder, name: str) -> Any:
    place, path = folder.where(name), folder.root / name
    with folder.open(name) as file, warnings.catch_warnings(action="ignore"):
        try:
            if is_zip := zipfile.is_zipfile(file):
                _verify(file)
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


def _verify(file: Any) -> None:
    """torch does not look at the archive's checksums, and may have been told to write none."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            with archive.open(member) as stream:
                while member.CRC and stream.read(2**20):
                    pass


def _weights_in(saved: Mapping[Any, Any], depth: int = 0) -> dict[str, Tensor]:
    parts = {str(key): value for key, value in saved.items() if isinstance(value, Mapping)}
    if depth < _MAX_DEPTH:
        for key in _WEIGHTS:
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
    for key in _STEPS:
        value = saved.get(key)
        value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        if type(value) is int and value >= 0:
            return value
    return max(counted, default=None)
