"""Which of a checkpoint's tensors are a model's weights, for those who use it rather than resume it."""

from typing import NamedTuple

from onward.checkpoint.manifest import TensorEntry
from onward.checkpoint.reading import Checkpoint
from onward.errors import OnwardError

EMA = "ema"
"""The trainer tracks its moving average under this name, with `weights` under the model's keys."""


class Stored(NamedTuple):
    """Says where in a checkpoint a weight is."""

    owner: str
    name: str
    entry: TensorEntry


def stored_weights(checkpoint: Checkpoint, module: str, averaged: bool = True) -> dict[str, Stored]:
    """By the module's own keys. Where the trainer kept a moving average, that takes a weight's place.

    An average is at least float32, whatever the weight's type.
    """
    objects = checkpoint.manifest.objects
    has_average = averaged and module == "model" and EMA in objects and objects[EMA].kind == "MovingAverage"
    found = {}
    for owner in (module, EMA) if has_average else (module,):
        for key, node in objects[owner].state["weights"].items():
            if isinstance(node, dict) and node.keys() & {"$sparse", "$complex128"}:
                raise OnwardError(
                    f"{module}.{key} is sparse or complex128, which safetensors cannot hold. Nothing was "
                    "written. Restore the model with Run(...), and save it in another format from there."
                )
            if isinstance(node, dict) and "$tensor" in node:
                name = node["$tensor"]["name"]
                found[key] = Stored(owner, name, objects[owner].tensors[name])
    return found
