"""Optimizers that a library has wrapped. The state and the step hooks belong to the one inside."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

# These have no state of their own. Other wrappers, such as Lookahead, may.
_TRANSPARENT = {"AcceleratedOptimizer", "_FabricOptimizer", "LightningOptimizer"}


def with_wrappers_opened(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The objects to track. The loss scaler that Accelerate keeps inside its optimizer joins them."""
    opened = {name: value for name, value in objects.items() if value is not None}
    for name, value in list(opened.items()):
        while _TRANSPARENT & {kind.__name__ for kind in type(value).__mro__}:
            scaler = vars(value).get("scaler")
            if scaler is not None and not any(scaler is other for other in opened.values()):
                opened[f"{name}_scaler"] = scaler
            value = opened[name] = value.optimizer
    return opened


def innermost(optimizer: Optimizer) -> Optimizer:
    """A wrapper that has not run `Optimizer.__init__` takes no hooks."""
    if "_optimizer_step_post_hooks" in vars(optimizer):
        return optimizer
    inner = next((held for held in vars(optimizer).values() if isinstance(held, Optimizer)), None)
    return optimizer if inner is None else innermost(inner)
