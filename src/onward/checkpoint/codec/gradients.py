"""The gradients that still await an optimizer step.

A gradient that an optimizer has used and nothing has touched since is spent. It comes back as zeros,
which any kind of `zero_grad` then treats as it would the real one. A loop that has ever taken two
steps with the same gradient tensor may be adding to it, so there none is taken for spent. Nor are
those of the first step, when nothing is known of the loop yet.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from onward.checkpoint.codec.values import Decoder, Encoder
from onward.checkpoint.codec.wrapped import innermost


class _Use(NamedTuple):
    """Notes on a gradient that an optimizer has stepped with it."""

    version: int
    spent: bool


_USE = "_onward_use"


class GradientState:
    """Encodes and restores the parameters' gradients."""

    def __init__(self, parameters: Callable[[], dict[Tensor, str]], optimizers: Iterable[Optimizer]) -> None:
        self._parameters = parameters
        self._hooks = [innermost(each).register_step_post_hook(self._note_step) for each in optimizers]
        self.optimizer_steps = 0
        self.steps_by_optimizer = Counter[int]()
        self._first_steps = len(self._hooks)  # that are still to come
        self._reuses = False
        self.found_in_use: set[str] = set()
        """The found optimizers that have ever stepped in this run. Others may be left from an earlier one."""
        self._left_over: dict[Tensor, tuple[Tensor, int]] = {}

    def watch(self, optimizers: Mapping[str, Optimizer], parameters: Iterable[Tensor]) -> None:
        """Follow what nobody named. The gradients that it has now are not the run's."""
        found = set(parameters)
        for name, optimizer in optimizers.items():
            self._hooks.append(innermost(optimizer).register_step_post_hook(partial(self._note_found, name)))
            found.update(each for group in optimizer.param_groups for each in group["params"])
        unnamed = found - self._parameters().keys()
        self._left_over = {each: (each.grad, each.grad._version) for each in unnamed if each.grad is not None}

    def _own(self) -> Iterator[tuple[Tensor, str]]:
        for parameter, name in self._parameters().items():
            gradient, version = self._left_over.get(parameter, (None, 0))
            if gradient is None or parameter.grad is not gradient or gradient._version != version:
                yield parameter, name

    def _note_found(self, name: str, optimizer: Optimizer, *_: Any) -> None:
        self._first_steps += name not in self.found_in_use
        self.found_in_use.add(name)
        self._note_step(optimizer)

    def waiting(self) -> list[Tensor]:
        """List the gradients that no optimizer has used yet."""
        gradients = (parameter.grad for parameter, _ in self._own() if parameter.grad is not None)
        return [each for each in gradients if getattr(each, _USE, _Use(-1, False)).version != each._version]

    def _note_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.optimizer_steps += 1
        self.steps_by_optimizer[id(optimizer)] += 1
        gradients = [
            p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        ]
        self._reuses = self._reuses or any(hasattr(gradient, _USE) for gradient in gradients)
        for gradient in gradients:
            setattr(gradient, _USE, _Use(gradient._version, not (self._reuses or self._first_steps)))
        self._first_steps = max(0, self._first_steps - 1)

    def encode(self, encoder: Encoder) -> Any:
        waiting, spent, used = {}, [], []
        for parameter, name in self._own():
            if (gradient := parameter.grad) is None:
                continue
            use = getattr(gradient, _USE, None)
            if use == _Use(gradient._version, spent=True) and not gradient.is_sparse:
                spent.append(name)
            else:
                waiting[name] = gradient
                used += [name] if use else []
        doubts = {
            "first_steps": self._first_steps,
            "reuses": self._reuses,
            "found": sorted(self.found_in_use),
        }
        state = {"waiting": encoder.encode(waiting), "spent": spent, "used": used}
        return state | {name: doubt for name, doubt in doubts.items() if doubt}

    def restore(self, stored: Any, decoder: Decoder) -> None:
        spent, used = set(stored["spent"]), set(stored["used"])
        self._first_steps, self._reuses = stored.get("first_steps", 0), stored.get("reuses", False)
        self.found_in_use = set(stored.get("found", ()))
        for parameter, name in self._parameters().items():
            parameter.grad = None
            if name in spent:
                parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
                setattr(parameter.grad, _USE, _Use(parameter.grad._version, spent=True))
            elif name in stored["waiting"]:
                parameter.grad = decoder.decode_for(parameter, stored["waiting"][name]).to(parameter.device)
                if name in used:
                    setattr(parameter.grad, _USE, _Use(parameter.grad._version, spent=False))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
