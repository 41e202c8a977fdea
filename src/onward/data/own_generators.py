"""Finds the random generators that a data set or `collate` holds, and seeds them for each piece of work.

A generator is known by its place in the walk, so the walk's order is part of the run folder's format.
"""

import dis
import random
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator
from torch.utils.data import IterableDataset

from onward import seeds
from onward.libraries import is_users_file

Spared = Collection[Any] | None
"""The generators that are left as they are. None spares all, as runs that began in format 1 did."""

_MOST_GENERATORS = 1024
_MOST_VISITS = 50_000
_MOST_DEPTH = 32
# A container is left after this many values without a generator: it holds examples, or a cache.
_BARREN_VISITS = 1500
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, ModuleType)
# What these hold is not the data's, and a spawned worker's copy of it is not the same.
_CLOSED = ("logging.", "threading.", "multiprocessing.", "tempfile.", "onward.")
_WRAPPING_DATA = (
    "onward.data.mixtures.",
    "onward.trainer.phases.",
    "onward.recipes.",
    "onward.tools.replay.",
)
_TWISTER_WORDS = 624


class OwnGenerators:
    """Seeds the generators that `holders` can reach. They are looked for once, as it is built."""

    def __init__(self, holders: Iterable[Any] = (), spared: Spared = None) -> None:
        self._holders = list(holders)
        self._spared = None if spared is None else [each for each in spared if _is_generator(type(each))]
        self._found: list[Any] | None = self._find()

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker looks again, since it imports some of them afresh."""
        return vars(self) | {"_found": None}

    def seeded(self, run_seed: int, purpose: str, *numbers: int) -> AbstractContextManager[None]:
        """Seed each for one piece of work. It then gets its state back, as if a worker had done the work."""
        if self._found is None:
            self._found = self._find()
        return _seeded(self._found, (run_seed, "own", purpose, *numbers)) if self._found else nullcontext()

    def look_again(self) -> None:
        self._found = None

    def _find(self) -> list[Any]:
        return [] if self._spared is None else _Walk(self._spared).through(self._holders)


@contextmanager
def _seeded(generators: list[Any], key: tuple[int | str, ...]) -> Iterator[None]:
    states = list(map(_state_of, generators))
    try:
        for place, generator in enumerate(generators):
            _seed(generator, (*key, place))
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            _set_state(generator, state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seed(generator: Any, key: tuple[int | str, ...]) -> None:
    if isinstance(generator, torch.Generator):
        seeds.fill_generator(generator, key)
    elif isinstance(generator, random.Random):
        generator.seed(int.from_bytes(seeds.entropy(key, 16), "little"))
    elif isinstance(generator, np.random.RandomState):
        state: Any = _numpy_state(_core(generator), key) | {"has_gauss": 0, "gauss": 0.0}
        generator.set_state(state)
    else:
        generator.state = _numpy_state(generator, key)


def _numpy_state(bits: Any, key: tuple[int | str, ...]) -> dict[str, Any]:
    if type(bits) is np.random.MT19937:  # whose own seeding takes several times as long
        words = np.frombuffer(seeds.entropy(key, 4 * _TWISTER_WORDS), "<u4").tolist()
        return {"bit_generator": "MT19937", "state": {"key": words, "pos": _TWISTER_WORDS}}
    return dict(type(bits)(int.from_bytes(seeds.entropy(key, 16), "little")).state)


def _is_generator(kind: type) -> bool:
    kinds = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
    return issubclass(kind, (*kinds, torch.Generator)) and not issubclass(kind, random.SystemRandom)


def _core(generator: Any) -> Any:
    """Return what holds the state, which several NumPy generators may share."""
    if isinstance(generator, np.random.RandomState):
        return generator._bit_generator  # noqa: SLF001
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator


class _Walk:
    """Walks depth first through attributes, containers and functions, and runs none of the user's code."""

    def __init__(self, spared: list[Any]) -> None:
        global_ones = [random.random.__self__, get_bit_generator(), torch.default_generator]  # type: ignore[attr-defined]
        self._taken = {id(_core(each)) for each in (*spared, *global_ones)}
        self._seen: dict[int, Any] = {}  # which keeps each alive, so that its id is not used again
        self._found: list[Any] = []
        self._visits = 0

    def through(self, holders: list[Any]) -> list[Any]:
        for holder in holders:
            self._visits = 0
            self._visit(holder, 0)
        return self._found

    def _visit(self, value: Any, depth: int) -> None:
        self._visits += 1
        if issubclass(kind := type(value), _LEAVES) or id(value) in self._seen:
            return
        if depth > _MOST_DEPTH or self._visits > _MOST_VISITS or len(self._found) == _MOST_GENERATORS:
            return
        self._seen[id(value)] = value
        if _is_generator(kind):
            self._take(value)
            return
        for container in (dict, list, tuple, deque):
            if issubclass(kind, container):
                items: Any = dict.values(value) if container is dict else container.__iter__(value)
                with suppress(RuntimeError):  # a cache that another thread is filling
                    self._visit_items(items, depth)
                if kind is container:
                    return
        for part in _parts(value):
            self._visit(part, depth + 1)

    def _visit_items(self, items: Iterable[Any], depth: int) -> None:
        found, since = len(self._found), self._visits
        for item in items:
            self._visit(item, depth + 1)
            if len(self._found) > found:
                found, since = len(self._found), self._visits
            elif self._visits - since > _BARREN_VISITS:
                return

    def _take(self, generator: Any) -> None:
        is_on_cpu = not isinstance(generator, torch.Generator) or generator.device.type == "cpu"
        if is_on_cpu and id(core := _core(generator)) not in self._taken:
            self._taken.add(id(core))
            self._found.append(generator if isinstance(generator, np.random.RandomState) else core)


def _parts(value: Any) -> list[Any]:
    kind: Any = type(value)
    if kind is FunctionType:
        return _parts_of_function(value)
    if kind is MethodType:
        return [value.__self__, value.__func__]
    if kind is BuiltinMethodType:
        return [value.__self__]
    if issubclass(kind, partial):
        return [value.func, value.args, value.keywords]
    if kind in (staticmethod, classmethod, property):
        return [value.fget if kind is property else value.__func__]
    if issubclass(kind, type):
        return _parts_of_class(value)
    if _is_closed(kind):
        return []
    parts: list[Any] = []
    with suppress(AttributeError, TypeError):
        parts += object.__getattribute__(value, "__dict__").values()
    for slot in _slots(kind):
        with suppress(AttributeError):
            parts.append(slot.__get__(value))
    return [*parts, kind]


def _parts_of_function(function: FunctionType) -> list[Any]:
    parts = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            parts.append(cell.cell_contents)
    if is_users_file(function.__code__.co_filename):
        for name, *attributes in _globals_read(function.__code__):
            value = function.__globals__.get(name)
            while attributes and type(value) is ModuleType:  # such as config.RNG
                is_users = is_users_file(vars(value).get("__file__") or "")
                value = vars(value).get(attributes.pop(0)) if is_users else None
            parts.append(value)
    return parts


def _parts_of_class(kind: type) -> list[Any]:
    """Return the attributes and methods of the user's own classes among its bases."""
    parts = []
    for base in kind.__mro__:
        members = vars(base)
        if any(
            type(each) is FunctionType and is_users_file(each.__code__.co_filename)
            for each in members.values()
        ):
            # By name, since a class that was sent to a spawned worker has them in another order.
            names = [name for name in sorted(members) if name not in ("__init__", "__post_init__")]
            parts += [members[name] for name in names if not name.startswith(("_abc_", "__dataclass_"))]
    return parts


@lru_cache(maxsize=1024)
def _slots(kind: type) -> list[Any]:
    with_slots = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [each for members in with_slots for each in members.values() if type(each) is MemberDescriptorType]


@lru_cache(maxsize=1024)
def _is_closed(kind: type) -> bool:
    if (module := f"{kind.__module__}.").startswith(_CLOSED) and not module.startswith(_WRAPPING_DATA):
        return True
    # A stream with a state_dict may compute its order again from a generator that must not change.
    is_stream = issubclass(kind, IterableDataset) or (
        hasattr(kind, "__iter__") and not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__"))
    )
    return is_stream and hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


@lru_cache(maxsize=1024)
def _globals_read(code: CodeType) -> list[list[str]]:
    """List each global that the code reads, followed by the attributes that it takes from it."""
    reads: list[list[str]] = []
    is_reading = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            reads.append([instruction.argval])
            is_reading = True
        elif is_reading and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            reads[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_reading = False
    inner = (read for each in code.co_consts if isinstance(each, CodeType) for read in _globals_read(each))
    return [*reads, *inner]
