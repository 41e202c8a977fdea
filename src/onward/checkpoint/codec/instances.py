"""Stores objects of a few kinds of class by their attributes, and builds them again without running code.

A checkpoint can name only a class that is imported already and has no finalizer. It must be an optimizer, a
scheduler, a module, the user's own, on a short list, or from the small package of something that is tracked.
"""

import sys
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from onward.checkpoint.codec.values import Decoder, Encoder
from onward.checkpoint.users_code import is_users_module, package_of

_BASES = (Optimizer, LRScheduler, nn.Module, BasePruningMethod)
_LISTED = (SimpleNamespace, Namespace, Subset, TensorDataset, ConcatDataset, torch.GradScaler)
_LISTED_BY_NAME = {"transformers.tokenization_utils_base:BatchEncoding"}
_LARGE_PACKAGES = {
    "torch",
    "numpy",
    "transformers",
    "accelerate",
    "lightning",
    "onward",
    *sys.stdlib_module_names,
}
_CONTAINERS: tuple[Any, ...] = (OrderedDict, dict, list, tuple, SimpleNamespace)


class Classes:
    """Knows which classes a checkpoint may name."""

    def __init__(self, owners: Collection[Any]) -> None:
        self._packages = {package_of(type(owner).__module__) for owner in owners} - _LARGE_PACKAGES
        self.local: dict[str, type] = {}
        """The user's classes that the loop can reach, since one defined in a function has no other name."""

    def name(self, kind: type) -> str | None:
        """Give the name to store, or None for a class that could not be found and built again."""
        with suppress(ValueError, TypeError):
            if self.find(name := name_of(kind)) is kind:
                return name if issubclass(kind, Enum | tuple) or blank(kind) is not None else None
        return None

    def find(self, name: str) -> type:
        module, _, qualified = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in qualified.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        found = self.local.get(name, found)
        if not isinstance(found, type) or name_of(found) != name:
            raise ValueError(f"the class {name} is not imported")
        is_listed = issubclass(found, _BASES) or found in _LISTED or name in _LISTED_BY_NAME
        is_own = is_users_module(module) or package_of(module) in self._packages
        if hasattr(found, "__del__") or not (is_listed or is_own):
            raise ValueError(f"a checkpoint may not name the class {name}")
        return found


class InstanceEncoder(Encoder):
    """Also encodes the objects that a state holds. One that is tracked itself is stored as its name."""

    keeps_functions = True

    def __init__(self, owner: str, classes: Classes, named: Mapping[str, Any]) -> None:
        super().__init__(owner)
        self._classes = classes
        self._named = named
        self._is_inside = False

    def encode_other(self, value: Any, path: tuple[Any, ...]) -> Any:
        if name := next((name for name, each in self._named.items() if each is value), None):
            return {"$named": name}
        if (name := self._classes.name(type(value))) is None:
            # The live object has it again. A scheduler's own state leaves its functions out too.
            return (
                {"$function": None}
                if self._is_inside and callable(value)
                else super().encode_other(value, path)
            )
        if isinstance(value, Enum):
            return {"$enum": [name, value.name]}
        base = container_of(type(value))
        items = None if base in (object, SimpleNamespace) else self.encode(_plain(base, value), path)
        was_inside, self._is_inside = self._is_inside, self.keeps_functions
        # A scheduler puts a wrapper of `step` among its optimizer's attributes.
        attributes = [
            [key, _as_static_method(value, item) or self.encode(item, (*path, key))]
            for key, item in attributes_of(value).items()
            if not (isinstance(value, Optimizer) and isinstance(item, FunctionType))
        ]
        self._is_inside = was_inside
        return {"$object": [name, attributes, items]}


class InstanceDecoder(Decoder):
    """Fills an object in place where the live one is of its class."""

    def __init__(
        self, source: Decoder, off_limits: Iterable[int], classes: Classes, named: Mapping[str, Any]
    ) -> None:
        super().__init__(source.entries, source.read_into, off_limits, source.device)
        self._classes = classes
        self._named = named

    def decode_other(self, tag: str, body: Any, live: Any) -> Any:
        if tag == "$named":
            return self._named[body]
        if tag == "$function":
            if not callable(live):
                raise ValueError("it held a function, which a checkpoint cannot build again")
            return live
        if tag == "$enum":
            return vars(self._classes.find(body[0]))["_member_map_"][body[1]]
        if tag != "$object":
            return super().decode_other(tag, body, live)
        kind, attributes, items = self._classes.find(body[0]), body[1], body[2]
        base = container_of(kind)
        if base is tuple:
            return tuple.__new__(kind, self.decode(items))
        built = live if type(live) is kind and self.claim(id(live)) else blank(kind)
        self.note_built(built)
        counterparts = dict(attributes_of(built))
        for key, node in attributes:
            if isinstance(node, dict) and "$static" in node:
                set_attribute(built, key, _static_methods(kind)[node["$static"]])
            else:
                set_attribute(built, key, self.decode(node, counterparts.get(key)))
        if base not in (object, SimpleNamespace):
            base.clear(built)
            base.__init__(built, self.decode(items))
        return built

    def note_built(self, built: Any) -> None:
        """Learn of an object before its attributes, which may refer to it."""


def _static_methods(kind: type) -> dict[str, Any]:
    """Give those of a scheduler, which may have chosen its curve from among them."""
    members = vars(kind).items() if issubclass(kind, LRScheduler) else ()
    return {name: member.__func__ for name, member in members if isinstance(member, staticmethod)}


def _as_static_method(owner: Any, item: Any) -> dict[str, str] | None:
    methods = _static_methods(type(owner)) if isinstance(item, FunctionType) else {}
    return next(({"$static": name} for name, method in methods.items() if method is item), None)


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def container_of(kind: type) -> Any:
    return next((base for base in _CONTAINERS if issubclass(kind, base)), object)


def blank(kind: type) -> Any:
    """Build an object with no attributes. None of its class's code runs."""
    return container_of(kind).__new__(kind)


def attributes_of(value: Any) -> dict[str, Any]:
    """Give the object's own `__dict__`, or a new dict if it has slots."""
    try:
        own: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        own = {}
    if not (slots := _slots_of(type(value))):
        return own
    own = dict(own)
    for name, slot in slots.items():
        with suppress(AttributeError):
            own[name] = slot.__get__(value)
    return own


def set_attribute(value: Any, name: str, item: Any) -> None:
    if not isinstance(name, str) or name.endswith("__"):
        raise ValueError(f"a checkpoint may not set the attribute {name}")
    if slot := _slots_of(type(value)).get(name):
        slot.__set__(value, item)
    else:
        object.__getattribute__(value, "__dict__")[name] = item


def _slots_of(kind: type) -> dict[str, Any]:
    if not getattr(kind, "__slots__", None):
        return {}
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: slot for name, slot in members if isinstance(slot, MemberDescriptorType)}


def _plain(base: Any, value: Any) -> Any:
    return dict(base.items(value)) if issubclass(base, dict) else list(base.__iter__(value))
