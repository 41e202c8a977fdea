"""LAMB: Adam's direction, with each tensor's step scaled to that tensor's norm (You et al., 2020)."""

from collections.abc import Callable, Iterable
from typing import Any

import torch


class Lamb(torch.optim.Optimizer):
    """LAMB as in the paper. `debias=False` and `max_norm=10` give a variant that much published code uses."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        debias: bool = True,
        max_norm: float | None = None,
    ) -> None:
        variant = {"debias": debias, "max_norm": max_norm}
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, **variant}
        )

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                if (gradient := weight.grad) is None:
                    continue
                if not (state := self.state[weight]):
                    state.update(
                        step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                    )
                state["step"] += 1
                mean = state["exp_avg"].lerp_(gradient, 1 - beta1)
                square = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
                if group["debias"]:
                    count = float(state["step"])
                    mean, square = mean / (1 - beta1**count), square / (1 - beta2**count)
                direction = (mean / (square.sqrt() + group["eps"])).add_(weight, alpha=group["weight_decay"])
                size, length = weight.norm().clamp(max=group["max_norm"] or torch.inf), direction.norm()
                trust = torch.where((size > 0) & (length > 0), size / length, 1.0)
                weight.sub_(direction * trust, alpha=group["lr"])
