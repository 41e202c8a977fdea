"""The state of a callback that has no `state_dict`: those of its attributes that have changed.

One that has not changed since the loop began is a setting, so an edit to it takes effect.
"""

import time
from pathlib import PurePath
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves

from onward.checkpoint.codec.values import Decoder, Encoder
from onward.checkpoint.manifest import state_digest
from onward.checkpoint.tensor_files import describe
from onward.errors import OnwardError

_CLOCKS = {clock: clock() for clock in (time.time, time.monotonic, time.perf_counter)}


class AttributeState:
    """Saves an object's changed attributes. Files, modules, parameters and clock readings are left out."""

    def __init__(self, holder: object) -> None:
        self._attributes = vars(holder)
        self._first: dict[str, str | None] | None = None

    def note_first_values(self) -> None:
        self._first = {name: summary(value) for name, value in self._storable().items()}

    def changed(self) -> dict[str, Any]:
        first, values = self._first, self._storable()
        summaries = {name: summary(value) for name, value in values.items()} if first is not None else {}
        return {
            name: values[name]
            for name, now in summaries.items()
            if now not in (None, (first or {}).get(name))
        }

    def encode(self, encoder: Encoder) -> Any:
        return encoder.encode(self.changed())

    def restore(self, stored: Any, decoder: Decoder) -> None:
        if self._first is not None:  # else the restore at the first boundary will do it
            self._attributes.update(
                {name: decoder.decode(node, self._attributes.get(name)) for name, node in stored.items()}
            )

    def _storable(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._attributes.items()
            if not (is_clock_reading(value) or isinstance(value, str | PurePath))
            and not any(isinstance(leaf, nn.Parameter) for leaf in tree_leaves(value))
        }


def summary(value: Any) -> str | None:
    """Give a text that is equal for equal values, or None if a checkpoint cannot hold the value."""
    if type(value) in (bool, int, float, type(None)):
        return repr(value)
    encoder = Encoder("")
    try:
        state = encoder.encode(value)
    except OnwardError:
        return None
    return "#" + state_digest(state, {name: describe(tensor) for name, tensor in encoder.tensors.items()})


def is_clock_reading(value: Any) -> bool:
    return type(value) is float and any(first - 60 <= value <= clock() for clock, first in _CLOCKS.items())
