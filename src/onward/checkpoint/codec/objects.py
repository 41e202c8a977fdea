"""The state of everything that is neither a module nor an optimizer."""

import json
import random
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onward.checkpoint.codec.values import Decoder, Encoder
from onward.errors import OnwardError


@dataclass
class ObjectState:
    """State that an object hands out and takes back itself."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    restores_in_place: bool = False

    def encode(self, encoder: Encoder) -> Any:
        return encoder.encode(self.get())

    def restore(self, stored: Any, decoder: Decoder) -> None:
        # Only the live tensors can tell which rows of a sharded one are this process's.
        is_in_place = self.restores_in_place or any(entry.pieces for entry in decoder.entries.values())
        self.set(decoder.decode(stored, self.get() if is_in_place else _objects_in(self.get, stored)))


class HeldState:
    """A value that the run itself holds, or that `current` works out."""

    def __init__(self) -> None:
        self.value: Any = None
        self.current: Callable[[], Any] = lambda: self.value

    def encode(self, encoder: Encoder) -> Any:
        return encoder.encode(self.current())

    def restore(self, stored: Any, decoder: Decoder) -> None:
        self.value = decoder.decode(stored)


@dataclass
class ValueState:
    """A dict or a tensor, refilled in place."""

    value: Any

    def encode(self, encoder: Encoder) -> Any:
        return encoder.encode(self.value)

    def restore(self, stored: Any, decoder: Decoder) -> None:
        restored = decoder.decode(stored, self.value)
        if restored is not self.value:
            self.value.data = restored.data
            self.value.requires_grad_(restored.requires_grad)


def generator_state(generator: Any) -> ObjectState | None:
    if isinstance(generator, torch.Generator):
        return ObjectState(generator.get_state, generator.set_state)
    if isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        return ObjectState(generator.getstate, generator.setstate)
    if isinstance(generator, np.random.RandomState):
        return ObjectState(lambda: generator.get_state(legacy=False), generator.set_state)
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(generator, "bit_generator", generator)
        return ObjectState(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None


def object_state(name: str, tracked: Any) -> ObjectState | ValueState:
    if isinstance(tracked, torch.Tensor):
        return ValueState(tracked)
    if isinstance(tracked, type):
        raise OnwardError(
            f"`{name}` is the class {tracked.__name__}, which cannot be tracked. Build one first."
        )
    if hasattr(tracked, "state_dict") and hasattr(tracked, "load_state_dict"):
        return ObjectState(tracked.state_dict, tracked.load_state_dict, hasattr(tracked, "restores_in_place"))
    raise OnwardError(
        f"`{name}` is not an argument of Run, and its {type(tracked).__name__} cannot be tracked: that takes "
        "state_dict() and load_state_dict(), a tensor or a seeded generator. Keep plain values in run.state."
    )


def _objects_in(get: Callable[[], Any], stored: Any) -> Any:
    """Give only the objects in the live state, such as a scheduler's scheduler, to be filled in place."""

    def only_objects(value: Any) -> Any:
        if type(value) in (dict, OrderedDict):
            return {key: only_objects(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return list(map(only_objects, value))
        return value if hasattr(value, "__dict__") and not isinstance(value, torch.Tensor) else None

    return only_objects(get()) if '"$object"' in json.dumps(stored) else None
