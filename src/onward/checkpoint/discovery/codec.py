"""Encodes found values. An object that the loop began with is stored as its path, so aliases hold."""

import random
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onward.checkpoint.codec.instances import Classes, InstanceDecoder, InstanceEncoder
from onward.checkpoint.codec.objects import generator_state
from onward.checkpoint.codec.values import Decoder, Encoder, dtype_name
from onward.checkpoint.discovery import lambdas
from onward.checkpoint.discovery.graph import Graph
from onward.checkpoint.discovery.kinds import ATOMS, is_remade_freely
from onward.checkpoint.discovery.nodes import Values
from onward.checkpoint.manifest import DTYPES
from onward.distributed.sharded.shards import is_sharded
from onward.errors import OnwardError

MISFITS = (LookupError, TypeError, ValueError, AttributeError, RuntimeError, OverflowError)
"""What a stored value raises where it does not fit the script."""
_SHORT_LIST = 64
_ALIGNMENT = 64  # elements, which is at least what any kernel looks at
_BIT_GENERATORS = {kind.__name__: kind for kind in (np.random.PCG64, np.random.MT19937, np.random.Philox)}


class TooLarge(Exception):
    """More than found state may take."""


class FoundEncoder(InstanceEncoder):
    """Encodes the pieces of one checkpoint. What it cannot store stays as a restart has it, and is listed."""

    keeps_functions = False

    def __init__(self, encoder: Encoder, graph: Graph, classes: Classes, modules: list[nn.Module]) -> None:
        super().__init__(encoder.owner, classes, {})
        self.tensors = encoder.tensors
        self._graph = graph
        self._modules = modules
        self._numbers: dict[int, tuple[int, Any]] = {}  # of the new objects, which are held so that ids last
        self.unstored: list[Any] = []
        self.bytes = self.items = 0
        self.most_bytes = self.most_items = 0

    @contextmanager
    def undone_on(self, kind: type[Exception]) -> Iterator[None]:
        tables: list[dict[Any, Any]] = [self.tensors, self._names, self._numbers]
        lengths = list(map(len, tables))
        try:
            yield
        except kind:
            for table, length in zip(tables, lengths, strict=True):
                while len(table) > length:
                    table.popitem()
            raise

    def encode(self, value: Any, path: tuple[Any, ...] = ()) -> Any:
        self._count(1, 8)
        if type(value) in (int, float, bool, str, type(None)):
            return super().encode(value, path)
        if node := self._graph.nodes.get(id(value)):
            return {"$at": list(node.path)}
        if id(value) in self._numbers:
            return {"$again": self._numbers[id(value)][0]}
        if isinstance(value, (*ATOMS, tuple)) or (type(value) is Tensor and id(value) not in self._weights):
            return self._new(value, path)
        self._numbers[id(value)] = len(self._numbers), value
        return {"$new": [len(self._numbers) - 1, self._new(value, path)]}

    def contents(self, value: Any, path: tuple[Any, ...]) -> Any:
        """Encode what is in an object that was there at first."""
        if isinstance(value, Tensor):
            return self._new(value, path, may_be_a_view=False)
        if isinstance(value, dict):
            return self._pairs(value, path)
        if state := generator_state(value):
            return self.encode(state.get(), path)
        return self._new(list(value) if isinstance(value, list | deque | set) else np.asarray(value), path)

    def encode_other(self, value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, range):
            return {"$range": [value.start, value.stop, value.step]}
        if type(value) is defaultdict:
            return {"$defaulting": [self._factory(value.default_factory), self._pairs(value, path)]}
        if (state := generator_state(value)) and (kind := _kind_of_generator(value)):
            return {"$generator": [kind, self.encode(state.get(), path)]}
        if name := lambdas.name_of(value):
            return {"$lambda": name}
        return super().encode_other(value, path)

    def _new(self, value: Any, path: tuple[Any, ...], may_be_a_view: bool = True) -> Any:
        if isinstance(value, Tensor) and not is_sharded(value):
            if id(value) in self._weights:
                return {"$weight": [dtype_name(value), list(value.shape), isinstance(value, nn.Parameter)]}
            if may_be_a_view and (view := self._as_view(value)):
                return view
            if may_be_a_view and (layout := _layout_of_a_cut(value)):
                return {"$cut": [*layout, self._new(value, path, may_be_a_view=False)]}
        if isinstance(value, Tensor | np.ndarray):
            self._count(0, value.nbytes if getattr(value, "layout", torch.strided) is torch.strided else 0)
        is_long = type(value) is list and len(value) > _SHORT_LIST
        if (
            is_long
            and set(map(type, value)) in ({float}, {int})
            and _is_exact(numbers := np.array(value), value)
        ):
            return {"$numbers": self._new(numbers, path)}
        try:
            if not (is_sharded(value) if isinstance(value, Tensor) else is_remade_freely(value)):
                return super().encode(value, path)
        except (OnwardError, RuntimeError):
            pass
        self.unstored.append(value)
        return {"$unstored": None}

    def _pairs(self, mapping: Mapping[Any, Any], path: tuple[Any, ...]) -> list[list[Any]]:
        return [
            [self.encode(key, (*path, number)), self.encode(item, (*path, number))]
            for number, (key, item) in enumerate(mapping.items())
        ]

    def _factory(self, factory: Any) -> Any:
        """A factory is code, so only the restarted script can supply it."""
        if factory is None or id(factory) in self._graph.nodes:
            return self.encode(factory)
        return {"$lambda": name} if (name := lambdas.name_of(factory)) else {"$unstored": None}

    def _as_view(self, tensor: Tensor) -> Any:
        """A tensor that shares the memory of an earlier one must go on doing so."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or not tensor.numel():
            return None
        base = self._by_storage.get(tensor.untyped_storage().data_ptr())
        if base is None or base.value.dtype != tensor.dtype:
            return None
        offset = tensor.storage_offset() - base.value.storage_offset()
        return {"$view": [list(base.path), list(tensor.shape), list(tensor.stride()), offset]}

    @cached_property
    def _by_storage(self) -> dict[int, Values]:
        return {
            tensor.untyped_storage().data_ptr(): node
            for node in reversed(self._graph.nodes.values())
            if isinstance(node, Values) and type(tensor := node.value) in (Tensor, nn.Parameter)
            if tensor.layout is torch.strided
        }

    @cached_property
    def _weights(self) -> set[int]:
        """The tensors that the tracked modules hold now, and store themselves."""
        return {
            id(tensor) for module in self._modules for tensor in module.state_dict(keep_vars=True).values()
        }

    def _count(self, items: int, size: int) -> None:
        self.items, self.bytes = self.items + items, self.bytes + size
        if self.items > self.most_items or self.bytes > self.most_bytes:
            raise TooLarge


class FoundDecoder(InstanceDecoder):
    """Builds found values. It reuses a live object only if the script has made that since the loop began."""

    def __init__(self, source: Decoder, graph: Graph, classes: Classes, pieces: Any) -> None:
        super().__init__(source, graph.nodes, classes, {})
        self._graph = graph
        self._pieces = pieces
        self._built: dict[int, Any] = {}
        self._building: int | None = None

    def decode(self, node: Any, live: Any = None) -> Any:
        # A live tensor or array may be a view of the data.
        is_safe = isinstance(live, nn.Parameter) or not isinstance(live, Tensor | np.ndarray)
        is_earlier = id(live) in self._graph.nodes
        if isinstance(node, dict) and node.keys() & {"$unstored", "$weight", "$new", "$defaulting"}:
            return super().decode(node, live)
        return super().decode(node, live if is_safe and not is_earlier else None)

    def decode_other(self, tag: str, body: Any, live: Any) -> Any:
        match tag:
            case "$at":
                return self._graph.resolve(tuple(body)).value
            case "$again":
                return self._built[body] if body in self._built else self.decode(self._definitions[body])
            case "$new":
                if body[0] not in self._built:
                    self._building = body[0] if "$object" in body[1] else None
                    self._built[body[0]] = self.decode(body[1], live)
                return self._built[body[0]]
            case "$view":
                base = self._graph.resolve(tuple(body[0])).value.detach()
                return base.as_strided(body[1], body[2], base.storage_offset() + body[3])
            case "$cut":
                return _laid_out(self.decode(body[2]), body[0], body[1])
            case "$weight":
                return self._weight(body[0], body[1], body[2], live)
            case "$numbers":
                return self._refill(live, self.decode(body).tolist())
            case "$range":
                return range(*body)
            case "$defaulting":
                factory = self.decode(body[0], getattr(live, "default_factory", None))
                if body[0] and not factory:
                    raise ValueError("it held a function, which a checkpoint cannot build again")
                return self._refill(live, defaultdict(factory, self._pairs(body[1], live)))
            case "$lambda":
                return lambdas.find(body, self._graph.codes) or live
            case "$generator":
                return self._generator(body[0], self.decode(body[1]))
            case "$unstored":
                return live
        return super().decode_other(tag, body, live)

    def note_built(self, built: Any) -> None:
        if self._building is not None:
            self._built[self._building], self._building = built, None

    def fill(self, live: Any, node: Any) -> None:
        """Put back what `FoundEncoder.contents` has stored."""
        if isinstance(live, Tensor):
            stored = self.decode(node, live if "$weight" in node else None)
            if (stored.shape, stored.dtype) != (live.shape, live.dtype):
                live.data = stored.detach().to(live.device)
            elif stored is not live:
                live.data.copy_(stored)
            if live.is_leaf and "$weight" not in node:
                live.requires_grad_(stored.requires_grad)
        elif isinstance(live, dict):
            pairs = self._pairs(node, dict(live))
            live.clear()
            for key, item in pairs.items():
                live[key] = item
        elif state := generator_state(live):
            state.set(self.decode(node))
        elif isinstance(live, list | deque | set):
            items = self.decode(node, list(live))
            live.clear()
            live.update(items) if isinstance(live, set) else live.extend(items)
        else:
            np.asarray(live)[...] = self.decode(node)

    def _weight(self, dtype: str, shape: list[int], is_parameter: bool, live: Any) -> Tensor:
        """Give a tensor of the right shape. The module's own state fills it."""
        if dtype not in DTYPES:
            raise ValueError(f"unknown type {dtype}")
        is_alike = isinstance(live, Tensor) and (dtype_name(live), list(live.shape)) == (dtype, shape)
        if is_alike and id(live) not in self._graph.nodes:
            return live  # type: ignore[no-any-return]
        tensor = torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)
        return nn.Parameter(tensor, tensor.is_floating_point()) if is_parameter else tensor

    def _generator(self, kind: str, stored: Any) -> Any:
        builders: dict[str, Any] = {
            "torch": torch.Generator,
            "random": random.Random,
            "numpy": np.random.RandomState,
        }
        built = builders[kind]() if kind in builders else np.random.Generator(_BIT_GENERATORS[kind]())
        state = generator_state(built)
        assert state is not None
        state.set(stored)
        return built

    @cached_property
    def _definitions(self) -> dict[int, Any]:
        """Each new object, for when the piece that holds it first is not restored."""
        found, waiting = {}, [self._pieces]
        while waiting:
            node = waiting.pop()
            if isinstance(node, dict) and "$new" in node:
                found[node["$new"][0]] = node
            waiting += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        return found


def _layout_of_a_cut(tensor: Tensor) -> tuple[list[int], int] | None:
    """Give the strides and the offset of a part of a larger tensor. Kernels round otherwise on a copy."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    strides, offset = list(tensor.stride()), int(tensor.storage_offset()) % _ALIGNMENT
    span = _span(tensor, strides)
    is_cut = 0 not in strides and tensor.numel() and (offset or span > tensor.numel())
    return (strides, offset) if is_cut and span <= _most_span(tensor) else None


def _laid_out(tensor: Tensor, strides: list[int], offset: int) -> Tensor:
    if (span := _span(tensor, strides)) > _most_span(tensor) or offset >= _ALIGNMENT:
        raise ValueError("a tensor's strides are too wide")
    cut = tensor.new_empty(offset + span).as_strided(tensor.shape, strides, offset)
    return cut.copy_(tensor.detach()).detach().requires_grad_(tensor.requires_grad)


def _span(tensor: Tensor, strides: list[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))


def _most_span(tensor: Tensor) -> int:
    """A narrow column of a large table is not worth the table's memory."""
    return max(64 * tensor.numel(), 2**16)


def _is_exact(numbers: Any, values: list[Any]) -> bool:
    """NumPy makes floats or objects of whole numbers that are too large."""
    return bool(numbers.dtype == (np.float64 if type(values[0]) is float else np.int64))


def _kind_of_generator(value: Any) -> str | None:
    if type(value) is np.random.Generator:
        return name if (name := type(value.bit_generator).__name__) in _BIT_GENERATORS else None
    if type(value) is torch.Generator:
        return "torch" if value.device.type == "cpu" else None
    return {random.Random: "random", np.random.RandomState: "numpy"}.get(type(value))
