"""Follows the objects that were given to `Run` from one loop to the next."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from onward.checkpoint.codec.instances import attributes_of
from onward.checkpoint.discovery import interpreter
from onward.checkpoint.users_code import is_users_code

Place = tuple[str, ...]
_KINDS = (nn.Module, Optimizer)


class NamedObjects:
    """Holds the objects by name. A new one in the variable that held one of them takes over its name."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects: dict[str, Any] = {}
        self._places: dict[str, list[Place]] = {}
        self.add(objects)
        self.has_news = False
        """Whether objects were added since the last loop began."""

    def add(self, objects: Mapping[str, Any]) -> None:
        self._objects |= objects
        self.has_news = True
        variables = dict(_variables()) if objects else {}
        for name, value in objects.items():
            self._places[name] = [place for place, each in variables.items() if each is value]

    def for_the_next_loop(self) -> dict[str, Any]:
        self.has_news = False
        self._objects |= self._replacements()
        return dict(self._objects)

    def has_a_new_model(self) -> bool:
        """Tell whether a module has given way to one with other weights, and not just to a wrapper."""
        pairs = ((new, self._objects[name]) for name, new in self._replacements().items())
        return any(
            isinstance(new, nn.Module) and {*new.parameters()}.isdisjoint(old.parameters())
            for new, old in pairs
        )

    def _replacements(self) -> dict[str, Any]:
        variables = dict(_variables()) if any(self._places.values()) else {}
        held = ((name, variables.get(place)) for name, places in self._places.items() for place in places)
        return {name: new for name, new in held if _replaces(new, self._objects[name])}


def _replaces(new: Any, old: Any) -> bool:
    if new is old or isinstance(new, type):
        return False
    is_alike = all(isinstance(new, kind) == isinstance(old, kind) for kind in _KINDS)
    return is_alike and hasattr(old, "load_state_dict") and hasattr(new, "load_state_dict")


def _variables() -> Iterator[tuple[Place, Any]]:
    """Yield the variables of the user's frames, and the attributes of their `self`."""
    for frame in interpreter.stack():
        if is_users_code(frame.f_code, frame.f_globals):
            is_function = interpreter.is_function(frame)
            variables = interpreter.variables_of(frame) if is_function else dict(frame.f_locals)
            scope = frame.f_code.co_qualname if is_function else f"{frame.f_globals.get('__name__')}"
            yield from (((scope, name), value) for name, value in variables.items())
            if "self" in variables:
                owner = type(variables["self"]).__qualname__
                yield from (((owner, ".", name), v) for name, v in attributes_of(variables["self"]).items())
