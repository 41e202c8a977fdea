"""The gradients that still await an optimizer step.

A gradient that an optimizer has used and nothing has touched since is spent. It comes back as zeros,
which any kind of `zero_grad` then treats as it would the real one. A loop that reuses the same
gradient tensor for the next step may be adding to it, so there it is never taken for spent.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from onward.store.values import Decoder, Encoder


class _Use(NamedTuple):
    version: int
    reused: bool


_USE = "_onward_use"


class GradientState:
    def __init__(self, parameters: Callable[[], dict[Tensor, str]], optimizers: Iterable[Optimizer]) -> None:
        self._parameters = parameters
        self._hooks = [optimizer.register_step_post_hook(self._note_step) for optimizer in optimizers]
        self.optimizer_steps = 0

    def _note_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.optimizer_steps += 1
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    setattr(gradient, _USE, _Use(gradient._version, hasattr(gradient, _USE)))

    def encode(self, encoder: Encoder) -> Any:
        waiting, spent, used = {}, [], []
        for parameter, name in self._parameters().items():
            if (gradient := parameter.grad) is None:
                continue
            use = getattr(gradient, _USE, None)
            if use == _Use(gradient._version, reused=False) and not gradient.is_sparse:
                spent.append(name)
            else:
                waiting[name] = gradient
                used += [name] if use else []
        return {"waiting": encoder.encode(waiting), "spent": spent, "used": used}

    def restore(self, stored: Any, decoder: Decoder) -> None:
        spent, used = set(stored["spent"]), set(stored["used"])
        for parameter, name in self._parameters().items():
            parameter.grad = None
            if name in spent:
                parameter.grad = torch.zeros_like(parameter)
                setattr(parameter.grad, _USE, _Use(parameter.grad._version, reused=False))
            elif name in stored["waiting"]:
                parameter.grad = decoder.decode(stored["waiting"][name]).to(parameter.device)
                if name in used:
                    setattr(parameter.grad, _USE, _Use(parameter.grad._version, reused=True))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
