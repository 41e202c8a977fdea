"""Python values to JSON plus named tensors, and back with their types intact. No pickle is involved.

What JSON lacks becomes an object with one key that starts with "$": `{"$tuple": [0.9, 0.999]}`.
"""

import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onward.checkpoint.manifest import DTYPES, FOUND, STATE, TensorEntry
from onward.distributed.sharded.shards import (
    Shard,
    address,
    is_sharded,
    local_part,
    replicated_like,
    shard_of,
)
from onward.errors import OnwardError
from onward.redaction import PLACEHOLDER, refilled, secrets_by_source, with_sources, without_own_secrets

_MAX_DEPTH = 32
_SEQUENCES = {"$tuple": tuple, "$set": set, "$frozenset": frozenset, "$size": torch.Size}
_MAPPINGS = {"$dict": dict, "$ordered": OrderedDict, "$counter": Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_TAGS: dict[type, str] = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def memory_key(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are one and the same view of the same memory, as tied weights are."""
    layout = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return (tensor.device, address(tensor) or id(tensor), *layout)


class Encoder:
    """Encodes one tracked object's state. The tensors that it collects are the live ones, not copies."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.tensors: dict[str, Tensor] = {}
        self.shards: dict[str, Shard] = {}
        """For each of `tensors` that is only this process's part."""
        self._names: dict[tuple[Any, ...], str] = {}
        self._secrets: dict[str, str] | None = None
        self.prefix = ""
        """Of the tensors' names."""

    def encode(self, value: Any, path: tuple[Any, ...] = ()) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int):
            return value
        if kind is str:
            return self._text(value, path)
        if kind is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if isinstance(value, Tensor):
            node, is_parameter = self._tensor(value, path), isinstance(value, nn.Parameter)
            trains = value.requires_grad and value.is_leaf
            return {"$leaf": [is_parameter, trains, node]} if is_parameter or trains else node
        if len(path) > _MAX_DEPTH:
            raise self._refusal(path[:3], f"contains itself, or is nested over {_MAX_DEPTH} levels deep")
        if kind is list:
            return self._items(value, path)
        if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
            return {key: self.encode(item, (*path, key)) for key, item in value.items()}
        if kind in _MAPPINGS.values():
            return {_TAGS[kind]: self._pairs(value, path)}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return {"$defaultdict": [value.default_factory.__name__, self._pairs(value, path)]}
        if kind in (set, frozenset):
            return {_TAGS[kind]: sorted(self._items(value, path), key=json.dumps)}
        if kind in _SEQUENCES.values():
            return {_TAGS[kind]: self._items(value, path)}
        if kind is deque:
            return {"$deque": [value.maxlen, self._items(value, path)]}
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._numpy(value, path)
        if kind is bytes:
            return {"$bytes": value.hex()}
        if kind is complex:
            return {"$complex": repr(value)}
        if kind is PosixPath:
            return {"$path": str(value)}
        if kind in (torch.dtype, torch.device):
            return {f"${kind.__name__}": str(value).removeprefix("torch.")}
        return self.encode_other(value, path)

    def encode_other(self, value: Any, path: tuple[Any, ...]) -> Any:
        raise self._refusal(path, f"is of type {type(value).__qualname__}")

    def _text(self, text: str, path: tuple[Any, ...]) -> Any:
        """A secret is stored as where it came from, so that a restart gets the one that it was given."""
        if self._secrets is None:
            self._secrets = secrets_by_source()
        stored = with_sources(text, self._secrets)
        if self.owner in (STATE, FOUND):  # not in other objects, whose texts may be training data
            stored = without_own_secrets(stored, str(path[-1]) if path else "")
            return {"$secret": stored} if "<hidden" in stored else text
        return text if stored == text else {"$secret": stored}

    def _items(self, items: Iterable[Any], path: tuple[Any, ...]) -> list[Any]:
        return [self.encode(item, (*path, index)) for index, item in enumerate(items)]

    def _pairs(self, mapping: Mapping[Any, Any], path: tuple[Any, ...]) -> list[list[Any]]:
        if any(isinstance(key, Tensor) for key in mapping):
            raise self._refusal(path, "has tensors as keys")
        return [[self.encode(k, (*path, k)), self.encode(v, (*path, k))] for k, v in mapping.items()]

    def _numpy(self, value: Any, path: tuple[Any, ...]) -> Any:
        dtype = value.dtype
        if dtype.hasobject or dtype.names:
            raise self._refusal(path, f"is a NumPy value of type {dtype}")
        if isinstance(value, np.generic) and dtype.kind in "biufU" and dtype != np.longdouble:
            return {"$scalar": [dtype.str, self.encode(value.item(), path)]}
        if isinstance(value, np.bytes_) and not value:  # which has no array of its own type
            return {"$scalar": [dtype.str, ""]}
        order = _axes_by_stride(value.strides)
        if not value.flags.c_contiguous and order != sorted(order):
            return {"$transposed": [np.argsort(order).tolist(), self._numpy(value.transpose(order), path)]}
        raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        tensor = torch.from_numpy(raw if raw.flags.writeable else raw.copy())
        shape = None if isinstance(value, np.generic) else list(value.shape)
        return {"$array": [dtype.str, shape, self._tensor(tensor, path)]}

    def _tensor(self, tensor: Tensor, path: tuple[Any, ...]) -> Any:
        tensor = tensor.detach()
        if tensor.is_sparse:
            parts = [list(tensor.shape), tensor.is_coalesced(), tensor._indices(), tensor._values()]
            return {"$sparse": self._items(parts, path)}
        if tensor.dtype is torch.complex128:
            return {"$complex128": self._tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        if tensor.is_meta or tensor.is_nested or tensor.layout is not torch.strided:
            raise self._refusal(path, "is a tensor that is neither dense nor sparse COO")
        if type(local_part(tensor)) is not Tensor or dtype_name(tensor) not in DTYPES:
            raise self._refusal(path, f"is a {type(tensor).__name__} of {tensor.dtype}")
        key = memory_key(tensor)
        if key not in self._names:
            name = self.prefix + (".".join(map(str, path)).encode(errors="replace").decode() or "value")
            while name in self.tensors or name == "__metadata__":  # which safetensors reserves
                name += "'"
            self._names[key] = name
            self.tensors[name] = local_part(tensor)
            if shard := shard_of(tensor):
                self.shards[name] = shard
        node: dict[str, Any] = {"name": self._names[key]}
        if not tensor.is_contiguous():
            node["order"] = _axes_by_stride(tensor.stride())
        if not tensor.is_cpu:
            node["device"] = tensor.device.type
        return {"$tensor": node}

    def _refusal(self, path: tuple[Any, ...], fault: str) -> OnwardError:
        place = self.owner + "".join(f"[{key!r}]" for key in path)
        return OnwardError(
            f"{place} {fault}, which a checkpoint cannot hold. Use numbers, text, tensors and NumPy "
            "arrays, in lists, tuples, sets and dicts. An object of your own can be tracked if it has "
            "state_dict() and load_state_dict()."
        )


class Decoder:
    """Decodes one object's state, into the `live` containers and tensors wherever they fit.

    Filling in place needs no second copy in memory, and references held elsewhere stay good.
    """

    def __init__(
        self,
        entries: Mapping[str, TensorEntry],
        read_into: Callable[[str, Tensor], None],
        off_limits: Iterable[int] = (),
        device: torch.device | None = None,
    ) -> None:
        """`device` takes the new tensors that were not on the CPU. By default it is the current one."""
        self.device = device
        self.entries = entries
        self.read_into = read_into
        self._loaded: dict[str, Tensor] = {}
        self._model: Tensor | None = None
        self._filled = set(off_limits)  # addresses of what must not be filled (again)

    def decode_for(self, parameter: Tensor, node: Any, live: Any = None) -> Any:
        """New tensors of the parameter's shape are sharded and placed as it is: its moments, its gradient."""
        self._model = parameter if is_sharded(parameter) else None
        usual, self.device = self.device, parameter.device
        try:
            return self.decode(node, live)
        finally:
            self._model, self.device = None, usual

    def decode(self, node: Any, live: Any = None) -> Any:
        if isinstance(node, list):
            return self._refill(live, self._items(node, live))
        if not isinstance(node, dict):
            return node
        tag = next(iter(node), "")
        if not tag.startswith("$"):
            return self._refill(live, self._pairs(node.items(), live))
        body = node[tag]
        if tag in _MAPPINGS:
            return self._refill(live, _MAPPINGS[tag](self._pairs(body, live)))
        if tag in _SEQUENCES:
            return self._refill(live, _SEQUENCES[tag](self._items(body, live)))
        match tag:
            case "$tensor":
                return self._tensor(body, live)
            case "$leaf":
                is_parameter, trains, node = body
                tensor = self.decode(node, live)
                if is_parameter and tensor is not live:
                    return nn.Parameter(tensor, trains)
                return tensor.requires_grad_(trains)
            case "$defaultdict":
                return self._refill(live, defaultdict(_FACTORIES[body[0]], self._pairs(body[1], live)))
            case "$deque":
                return self._refill(live, deque(self._items(body[1], None), body[0]))
            case "$sparse":
                shape, coalesced, indices, values = self._items(body, None)
                return torch.sparse_coo_tensor(
                    indices, values, shape, is_coalesced=coalesced, check_invariants=True
                )
            case "$complex128":
                tensor = torch.view_as_complex(self.decode(body))
                if not self._may_fill(live, tensor.dtype, list(tensor.shape)):
                    return tensor
                return live.requires_grad_(False).copy_(tensor)
            case "$transposed":
                return self._refill(live, self.decode(body[1]).transpose(body[0]))
            case "$array":
                array = self.decode(body[2]).numpy().view(np.dtype(body[0]))
                return array[0] if body[1] is None else self._refill(live, array.reshape(body[1]))
            case "$secret":  # one with no source stays as the script has just set it
                text = refilled(body)
                return live if isinstance(live, str) and PLACEHOLDER.search(text) else text
            case "$scalar":
                return np.dtype(body[0]).type(self.decode(body[1]))
            case "$dtype":
                return {str(d): d for d in vars(torch).values() if type(d) is torch.dtype}[f"torch.{body}"]
        return self.decode_other(tag, body, live)

    def decode_other(self, tag: str, body: Any, live: Any) -> Any:
        return _PARSERS[tag](body)

    def _items(self, nodes: list[Any], live: Any) -> list[Any]:
        counterparts = dict(enumerate(live)) if type(live) in (list, tuple) else {}
        return [self.decode(node, counterparts.get(index)) for index, node in enumerate(nodes)]

    def _pairs(self, pairs: Iterable[Any], live: Any) -> dict[Any, Any]:
        counterparts = live if isinstance(live, dict) else {}
        keyed = ((self.decode(key), node) for key, node in pairs)
        return {key: self.decode(node, counterparts.get(key)) for key, node in keyed}

    def _refill(self, live: Any, value: Any) -> Any:
        if type(live) is not type(value) or not self.claim(id(live)):
            return value
        if isinstance(live, dict | set):
            live.clear()
            dict.update(live, value) if type(live) is Counter else live.update(value)
        elif isinstance(live, list) or (isinstance(live, deque) and live.maxlen == value.maxlen):
            live.clear()
            live.extend(value)
        elif isinstance(live, np.ndarray) and live.flags.writeable and _alike(live, value.dtype, value.shape):
            live[...] = value
        else:
            return value
        return live

    def _tensor(self, node: dict[str, Any], live: Any) -> Tensor:
        name = node["name"]
        if name not in self._loaded:
            entry = self.entries[name]
            dtype = getattr(torch, entry.dtype)
            if not self._may_fill(live, dtype, entry.shape):
                live = self._new_tensor(node, dtype, entry.shape, live)
            self.read_into(name, live.requires_grad_(False))
            self._loaded[name] = live
        return self._loaded[name]

    def _new_tensor(self, node: dict[str, Any], dtype: torch.dtype, shape: list[int], live: Any) -> Tensor:
        if self._model is not None and list(self._model.shape) == shape:
            return torch.empty_like(self._model, dtype=dtype)
        order = list(node.get("order", range(len(shape))))
        new = torch.empty_permuted(shape, order, dtype=dtype, device=self._device_for(node, live))
        # Such as Adafactor's factors, which are computed with the sharded parameter.
        return new if self._model is None or not shape else replicated_like(self._model, new)

    def _device_for(self, node: dict[str, Any], live: Any) -> torch.device:
        if "device" not in node:
            return torch.device("cpu")
        if isinstance(live, Tensor) and not live.is_cpu:
            return live.device
        return (
            self.device or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        )

    def _may_fill(self, live: Any, dtype: torch.dtype, shape: list[int]) -> bool:
        return _can_hold(live, dtype, shape) and self.claim(address(live))

    def claim(self, place: int) -> bool:
        """Two names for one object now may have had different values in the checkpoint."""
        is_free = place not in self._filled
        self._filled.add(place)
        return is_free


_PARSERS: dict[str, Callable[[str], Any]] = {
    "$float": float,
    "$complex": complex,
    "$bytes": bytes.fromhex,
    "$path": Path,
    "$device": torch.device,
}


def _axes_by_stride(strides: Sequence[int]) -> list[int]:
    """A layout is kept, because kernels add in another order for another one. A broadcast has none."""
    if 0 in strides:
        return list(range(len(strides)))
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _alike(array: Any, dtype: Any, shape: Iterable[int]) -> bool:
    return bool(array.dtype == dtype and tuple(array.shape) == tuple(shape))


def _can_hold(live: Any, dtype: torch.dtype, shape: list[int]) -> bool:
    if not isinstance(live, Tensor) or live.layout is not torch.strided or nn.parameter.is_lazy(live):
        return False
    return _alike(live, dtype, shape) and live.grad_fn is None and 0 not in live.stride()
