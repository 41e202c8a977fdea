"""Names a step's examples, and scores each of them alone."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from onward.data.descriptions import own_description
from onward.trainer.evaluation import evaluating
from onward.trainer.objective import Objective

_MOST_NUMBERS = 4
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 100


def describe(dataset: Any, number: int, example: Any) -> str:
    """In the data set's own words if it has any."""
    own = own_description(dataset, number)
    return _outline(example) if own is None else own


def loss_alone(objective: Objective, example: Any) -> float | None:
    try:
        batch = (objective.collate or default_collate)([example])
        with evaluating(objective.model):
            counts, loss = objective.counts(batch), objective.compute(batch)
    except Exception:  # the task's loss may need several examples, or training mode
        return None
    if isinstance(loss, Tensor):
        return float(loss)
    return sum(float(term) / max(1, counts.get(name, 1)) for name, term in loss.terms.items())


@contextmanager
def weights_put_back(model: nn.Module) -> Iterator[None]:
    """Even in eval mode a forward pass may write to them, as Embedding(max_norm=...) does."""
    built = (tensor for tensor in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(tensor))
    # Nothing can write to a broadcast tensor.
    tensors = [each.detach() for each in built if each.layout is not torch.strided or 0 not in each.stride()]
    copies = [tensor.to("cpu", copy=True) for tensor in tensors]
    yield
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.copy_(copy)


def _outline(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "tolist"):
        is_small = len(value.reshape(-1)) <= _MOST_NUMBERS
        return _brief.repr(value.tolist()) if is_small else f"<{' x '.join(map(str, value.shape))}>"
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_outline(item)}" for key, item in value.items())
    return ", ".join(map(_outline, value)) if isinstance(value, tuple) else _brief.repr(value)
