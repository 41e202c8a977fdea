"""Actnorm, and the convolutions that the couplings and the prior are made of. All take 2 sides or 3."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

_PACE = 3.0  # log-scales are stored at a third, so that they move three times as fast
_FIRST_STD = 0.05


class ActNorm(nn.Module):
    """(x + bias) * exp(log_scale) for each channel."""

    def __init__(self, channels: int, sides: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(channels, *[1] * sides))
        self.third_of_log_scale = nn.Parameter(torch.zeros_like(self.bias))
        self.is_measuring = False

    @property
    def log_scale(self) -> Tensor:
        return self.third_of_log_scale * _PACE

    def measure(self, x: Tensor) -> None:
        self.is_measuring = False  # a later pass, as when a loss decodes, has other inputs
        std, mean = torch.std_mean(x.transpose(0, 1).flatten(1), dim=1, correction=0)
        # A channel that does not vary, such as one of a single value, has no scale to learn from.
        scale = torch.where(std > 1e-4, 1 / (std + 1e-6), 1)
        self.bias.copy_(-mean.view_as(self.bias))
        self.third_of_log_scale.copy_(scale.log().view_as(self.bias) / _PACE)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_measuring:
            self.measure(x)
        log_scale = self.log_scale
        return (x + self.bias) * log_scale.exp(), log_scale.sum() * x[0, 0].numel()

    def invert(self, y: Tensor) -> Tensor:
        return y * (-self.log_scale).exp() - self.bias


@contextmanager
def measuring(model: nn.Module) -> Iterator[None]:
    """A forward pass in here sets each actnorm, in turn, so that its output has mean 0 and variance 1."""
    norms = [module for module in model.modules() if isinstance(module, ActNorm)]
    for norm in norms:
        norm.is_measuring = True
    try:
        yield
    finally:
        for norm in norms:
            norm.is_measuring = False


class Convolution(nn.Module):
    """It pads with zeros, and has one more input channel that is 1 on the padding. An actnorm follows."""

    def __init__(self, inputs: int, outputs: int, size: int, sides: int, is_zero: bool = False) -> None:
        """With `is_zero`, it starts by giving zeros, and no data sets its actnorm."""
        super().__init__()
        std = 0 if is_zero else _FIRST_STD
        self.weight = nn.Parameter(torch.randn(outputs, inputs, *[size] * sides) * std)
        self.edge = nn.Parameter(torch.randn(outputs, 1, *[size] * sides) * std) if size > 1 else None
        self.norm, self._is_zero = ActNorm(outputs, sides), is_zero

    def forward(self, x: Tensor) -> Tensor:
        if self.norm.is_measuring and not self._is_zero:
            self.norm.measure(self._convolved(x, torch.ones_like(self.norm.bias), None))
        # The actnorm goes into the weights, which are far smaller than the output.
        scale = self.norm.log_scale.exp()
        return self._convolved(x, scale, (self.norm.bias * scale).flatten())

    def _convolved(self, x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        convolve = functional.conv2d if x.ndim == 4 else functional.conv3d
        weight, margin = self.weight * scale[:, None], self.weight.shape[2] // 2
        if self.edge is None:
            return convolve(x, weight, bias)
        frame = functional.pad(torch.zeros_like(x[:1, :1]), [margin] * 2 * (x.ndim - 2), value=1.0)
        return convolve(x, weight, None, padding=margin).add_(
            convolve(frame, self.edge * scale[:, None], bias)
        )


class ZeroLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias, self.third_of_log_scale = (nn.Parameter(torch.zeros(outputs)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias) * (self.third_of_log_scale * _PACE).exp()
