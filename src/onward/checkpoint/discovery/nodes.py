"""Notes how one object stood when the loop began, so that a change can be seen cheaply."""

import ctypes
from collections import deque
from collections.abc import Callable, Container, Iterator, MutableMapping
from contextlib import suppress
from itertools import islice
from operator import is_
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from onward.checkpoint.codec.instances import attributes_of, set_attribute
from onward.checkpoint.codec.objects import ObjectState
from onward.checkpoint.discovery import interpreter
from onward.checkpoint.discovery.kinds import is_same, trace
from onward.distributed.sharded.shards import local_part

Key = str | int
Path = tuple[Key, ...]
ABSENT: Any = type("Absent", (), {})()
ADDED = "added parameters"
_MOST_COMPARED = 20_000  # items of a container. Of a larger one, only some are compared.
_MOST_NEW_KEYS = 64
_WHOLE_TENSOR, _WHOLE_ARRAY = 2**13, 2**22  # bytes. An array has no version counter, so more of it is read.


class Node:
    """An object that can be referred to by its path. The subclasses also see it change."""

    def __init__(self, value: Any, children: dict[Any, Any] | None = None) -> None:
        self.value = value
        self.first: dict[Any, Any] = {} if children is None else children
        """What it held when the loop began."""
        self.path: Path = ()
        self.label = ""
        self.parent: Node | None = None
        self.unit: Node | None = None
        """The outermost module or optimizer that it lies in."""

    def has_changed(self) -> bool:
        return False

    def undo(self, key: Any) -> None:
        """Put a slot, or with None the contents, back as they were at first, if they were kept."""

    def ancestors(self) -> Iterator[Any]:
        """Yield its own object, and those through which it was found."""
        node: Node | None = self
        while node is not None:
            yield node.value
            node = node.parent

    def is_displaced(self) -> bool:
        """Tell whether it, or an object through which it was found, has given its place to another."""
        parent = self.parent
        if isinstance(parent, Slots) and parent.read().get(self.path[-1], self.value) is not self.value:
            return True
        return parent is not None and parent.is_displaced()


class Slots(Node):
    """An object whose attributes are each judged alone."""

    def __init__(self, value: Any, skipped: Container[str] = ()) -> None:
        super().__init__(value)
        self.skipped = skipped
        self.first = dict(self.read())

    def read(self) -> Any:
        return attributes_of(self.value)

    def write(self, key: Any, item: Any) -> None:
        if item is ABSENT:
            attributes_of(self.value).pop(key, None)
        else:
            set_attribute(self.value, key, item)

    def undo(self, key: Any) -> None:
        for each in [*self.read(), *self.first] if key is None else [key]:
            self.write(each, self.first.get(each, ABSENT))

    def changed_keys(self) -> list[Any]:
        now, first = self.read(), self.first
        if len(now) == len(first) and all(map(is_, now.values(), first.values())):
            return []
        keys = (key for key in {**now, **first} if key not in self.skipped and not str(key).endswith("__"))
        return [key for key in keys if not is_same(now.get(key, ABSENT), first.get(key, ABSENT))]


class Entries(Slots):
    """A small dict with text keys. Its entries are judged alone, until it has become another dict."""

    def read(self) -> Any:
        return self.value

    def write(self, key: Any, item: Any) -> None:
        if item is ABSENT:
            self.value.pop(key, None)
        else:
            self.value[key] = item

    def has_changed(self) -> bool:
        now, first = self.value, self.first
        if len(now) == len(first):
            return bool(first) and list(now) != list(first)
        added = list(islice(now, len(first), len(first) + _MOST_NEW_KEYS + 1))
        is_extended = len(added) <= _MOST_NEW_KEYS and all(type(key) is str for key in added)
        return not is_extended or list(islice(now, len(first))) != list(first)


class ClassSlots(Slots):
    """A class of the user's, whose attributes may be counters."""

    def read(self) -> Any:
        return vars(self.value)

    def write(self, key: Any, item: Any) -> None:
        if item is not ABSENT and not key.endswith("__"):
            type.__setattr__(self.value, key, item)


class FunctionSlots(Slots):
    """A function of the user's: its closure, its attributes and its default arguments."""

    value: FunctionType

    def read(self) -> Any:
        found = {**vars(self.value), "__defaults__": self.value.__defaults__}
        for name, cell in self._cells().items():
            with suppress(ValueError):  # not assigned yet
                found[name] = cell.cell_contents
        return found

    def write(self, key: Any, item: Any) -> None:
        if item is not ABSENT and key in self._cells():
            self._cells()[key].cell_contents = item
        elif item is not ABSENT:
            set_attribute(self.value, key, item)

    def _cells(self) -> dict[str, Any]:
        return dict(zip(self.value.__code__.co_freevars, self.value.__closure__ or (), strict=True))


class OptimizerSlots(Slots):
    """A tracked optimizer. Its state names the parameters that it is given later, but cannot find them."""

    def __init__(self, value: Any, skipped: Container[str], is_loose: Callable[[Tensor], bool]) -> None:
        """`is_loose` tells a parameter that the loop began with, outside the tracked modules."""
        self._is_loose = is_loose
        self._first_members = set(_members(value))
        super().__init__(value, skipped)

    def read(self) -> Any:
        added = (each for each in _members(self.value) if each not in self._first_members)
        loose = tuple(filter(self._is_loose, added))
        return super().read() | {ADDED: loose} if loose else super().read()

    def write(self, key: Any, item: Any) -> None:
        if key != ADDED:
            super().write(key, item)
        elif item is not ABSENT:  # in any group, since its own state then sorts them
            members = set(_members(self.value))
            self.value.param_groups[-1]["params"] += [each for each in item if each not in members]


class Scope(Slots):
    """The variables of a module, or of a function that is on the stack."""

    def __init__(self, namespace: MutableMapping[str, Any]) -> None:
        Node.__init__(self, namespace)
        self.skipped = ()
        self.frame: FrameType | None = None
        self.place: tuple[CodeType, int] | None = None
        """Where its code last stood."""
        self.read_by_functions: set[str] = set()
        self.live: set[str] = set()
        """Those that can be read later, from where the code now stands."""

    def read(self) -> Any:
        return self.value

    def write(self, key: Any, item: Any) -> None:
        if item is not ABSENT and not key.endswith("__"):
            self.value[key] = item
            if self.frame:
                interpreter.set_variables(self.frame, {key: item})

    def changed_keys(self) -> list[Any]:
        return [
            name
            for name, first in self.first.items()
            if name in self.live and name in self.value and not is_same(self.value[name], first)
        ]


class Items(Node):
    """A container that is state as a whole, once anything is put in, taken out or moved."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._length, self.items = len(value), self._some_items()

    def has_changed(self) -> bool:
        if len(self.value) != self._length:
            return True
        now = self._some_items() if self._length else ()
        return not (all(map(is_, now, self.items)) or all(map(is_same, now, self.items)))

    def undo(self, key: Any) -> None:
        if self._length <= _MOST_COMPARED:
            self.value.clear()
            if isinstance(self.value, dict):
                for name, item in zip(self.items[: self._length], self.items[self._length :], strict=True):
                    self.value[name] = item
            else:
                self.value.update(self.items) if isinstance(self.value, set) else self.value.extend(
                    self.items
                )

    def _some_items(self) -> list[Any]:
        value = self.value
        if len(value) <= _MOST_COMPARED:
            return [*value, *dict.values(value)] if isinstance(value, dict) else list(value)
        if isinstance(value, list):
            return [*value[:: len(value) // 256], *value[:64], *value[-64:]]
        values = dict.values(value) if isinstance(value, dict) else value
        return [*islice(values, 64), *islice(reversed(values) if isinstance(value, dict | deque) else (), 64)]


class Values(Node):
    """A tensor or an array. Its bytes are sampled, since `.data` gets round the version counter."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.shape = shape_of(value)
        self._mark = self.mark()

    def has_changed(self) -> bool:
        return bool(self.mark() != self._mark)

    def mark(self) -> Any:
        value = self.value
        if isinstance(value, Tensor):
            version = 0 if value.is_inference() else value._version
            return version, value.requires_grad, value.shape, value.dtype, _sample(local_part(value))
        array = np.asarray(value)
        if array.nbytes > _WHOLE_ARRAY:
            flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
            array = np.concatenate([flat[:: array.size // 1021], flat[:1024], flat[-1024:]])
        return array.shape, xxhash.xxh3_64_intdigest(array.tobytes())


class Weight(Values):
    """A tensor of a tracked module, whose values that module's own state holds."""

    def mark(self) -> Any:
        return self.value.shape, self.value.dtype


class Generator(Node):
    """A random generator."""

    def __init__(self, value: Any, state: ObjectState) -> None:
        super().__init__(value)
        self.state = state
        self.first_state = state.get()

    def has_changed(self) -> bool:
        return not _is_equal(self.state.get(), self.first_state)

    def undo(self, key: Any) -> None:
        self.state.set(self.first_state)


class Hidden(Node):
    """An object whose state cannot be read: an iterator, or one that is written in C."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._trace = self._look()

    def has_changed(self) -> bool:
        now = self._look()
        return len(now) != len(self._trace) or not all(map(is_same, now, self._trace))

    def _look(self) -> list[Any]:
        with suppress(TypeError, ValueError):
            return [xxhash.xxh3_64_intdigest(memoryview(self.value).cast("B")[:_WHOLE_ARRAY])]
        return trace(self.value)


def shape_of(value: Any) -> str:
    array = value if isinstance(value, Tensor) else np.asarray(value)
    return f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}"


def _members(optimizer: Any) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _sample(tensor: Tensor) -> Any:
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested or not tensor.numel():
        return None
    if not (tensor.is_cpu and tensor.is_contiguous() and type(tensor) in (Tensor, torch.nn.Parameter)):
        rows = tensor.detach()[:: max(1, len(tensor) // 8)] if tensor.ndim else tensor.detach()
        return repr(rows.reshape(-1)[:: max(1, rows.numel() // 256)].tolist())
    start, size = tensor.data_ptr(), tensor.nbytes
    if size <= _WHOLE_TENSOR:
        return hash(ctypes.string_at(start, size))
    return [ctypes.string_at(start + at, 128) for at in (0, size // 3, 2 * size // 3, size - 128)]


def _is_equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(_is_equal(a[key], b[key]) for key in a)
    return bool((a == b).all() if isinstance(a, Tensor | np.ndarray) else a == b)
