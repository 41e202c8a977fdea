"""Measures the gradients of each layer."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from onward.distributed.sharded.shards import plain


def norms_by_layer(parameters: Iterable[tuple[str, Tensor]]) -> dict[str, float]:
    norms: dict[str, float] = {}
    for name, parameter in parameters:
        if (gradient := parameter.grad) is not None:
            gradient = plain(gradient)
            gradient = (gradient.coalesce().values() if gradient.is_sparse else gradient).detach().cpu()
            own = torch.linalg.vector_norm(gradient.to(torch.promote_types(gradient.dtype, torch.double)))
            layer = name.rpartition(".")[0] or name
            norms[layer] = math.hypot(norms.get(layer, 0.0), float(own))
    return norms
