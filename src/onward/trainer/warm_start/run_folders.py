"""Reads one checkpoint of an Onward run."""

from functools import partial
from typing import Any

from onward.checkpoint.codec.values import Decoder
from onward.checkpoint.reading import Checkpoint, pick
from onward.checkpoint.tensor_files import read_into, read_tensor
from onward.checkpoint.weights import EMA, stored_weights
from onward.errors import OnwardError
from onward.storage.folder import Folder
from onward.trainer.warm_start.contents import Contents, Slot, Weight


def run_contents(folder: Folder, which: str | None, with_state: bool) -> Contents:
    # The moments belong to the weights that were trained, and not to their average.
    checkpoint = pick(folder, which or ("last" if with_state else None), "all" if with_state else "weights")
    objects = checkpoint.manifest.objects
    if not (modules := [name for name, stored in objects.items() if stored.kind == "module"]):
        raise OnwardError(f"init.from is {folder}, which tracks no module, so it has no weights to give.")
    weights, keys, label = {}, {}, str(folder)
    for module in modules:
        # An own loop's further models are named as an nn.ModuleDict would name them.
        prefix = "" if module == "model" or len(modules) == 1 else f"{module}."
        for key, (owner, name, entry) in stored_weights(checkpoint, module, not with_state).items():
            read = partial(read_tensor, checkpoint, owner, name)
            left_out = entry.checksum if entry.is_left_out else None
            weights[prefix + key] = Weight(tuple(entry.shape), (owner, name), read, left_out)
            keys[f"{module}.{key}"] = prefix + key
            label = f"the moving average of {folder}" if owner == EMA else label
    groups = [
        [
            Slot(keys[name], None, partial(_state, checkpoint, owner, node))
            for name, node in stored.state["state"].items()
            if name in keys
        ]
        for owner, stored in objects.items()
        if isinstance(stored.state, dict) and stored.state.keys() >= {"groups", "state", "shared_state"}
    ]
    return Contents(label, weights, checkpoint.step, groups, checkpoint.close)


def _state(checkpoint: Checkpoint, owner: str, node: Any) -> dict[str, Any]:
    decoder = Decoder(checkpoint.manifest.objects[owner].tensors, partial(read_into, checkpoint, owner))
    return {key: value for key, value in decoder.decode(node).items() if value is not None}
