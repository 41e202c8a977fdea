"""A flow's layers, and the convolutions that the couplings and priors are made of. All take 2 sides or 3.

The `forward` of an invertible layer also gives the log-determinant, and its `invert` undoes it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from onward.recipes.glow.settings import GlowSettings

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
    """A linear layer that starts at zero, with a learnt scale on its output."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias, self.third_of_log_scale = (nn.Parameter(torch.zeros(outputs)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias) * (self.third_of_log_scale * _PACE).exp()


class Logit(nn.Module):
    """Spreads out the values at the ends of the range, where images such as digits have most of theirs."""

    def __init__(self, margin: float) -> None:
        super().__init__()
        self._margin = margin

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        span = 1 - 2 * self._margin
        below, above = ((0.5 + side * x).mul(span).add(self._margin).log() for side in (1, -1))
        return below - above, (math.log(span) - below - above).flatten(1).sum(1)

    def invert(self, y: Tensor) -> Tensor:
        return (y.sigmoid() - 0.5) / (1 - 2 * self._margin)


class Mixing(nn.Module):
    """An invertible 1x1 convolution."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(_rotation(channels))

    def matrix(self) -> tuple[Tensor, Tensor]:
        """With the log of its determinant's size."""
        return self.weight, _in_float64(lambda matrix: torch.linalg.slogdet(matrix)[1], self.weight)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):  # in 16 bits it could not be undone
            matrix, log_det = self.matrix()
            return _mixed(matrix, x), log_det * x[0, 0].numel()

    def invert(self, y: Tensor) -> Tensor:
        with torch.autocast(y.device.type, enabled=False):
            # Not inv(), whose check makes the host wait for a GPU. A singular matrix has an infinite loss.
            inverse = _in_float64(lambda matrix: torch.linalg.inv_ex(matrix)[0], self.matrix()[0])
            return _mixed(inverse.to(y.dtype), y)


class LuMixing(Mixing):
    """The same as P L (U + a diagonal), whose determinant is the diagonal's product."""

    permutation: Tensor
    signs: Tensor

    def __init__(self, channels: int) -> None:
        nn.Module.__init__(self)
        permutation, lower, upper = torch.linalg.lu(_rotation(channels))
        self.register_buffer("permutation", permutation.contiguous())
        self.register_buffer("signs", upper.diag().sign())
        self.triangles = nn.Parameter((lower.tril(-1) + upper.triu(1)).contiguous())
        self.log_diagonal = nn.Parameter(upper.diag().abs().log())

    def matrix(self) -> tuple[Tensor, Tensor]:
        lower = self.triangles.tril(-1) + torch.ones_like(self.signs).diag()
        upper = self.triangles.triu(1) + (self.signs * self.log_diagonal.exp()).diag()
        return self.permutation @ lower @ upper, self.log_diagonal.sum()


class Reordering(nn.Module):
    """Mix the channels by a fixed permutation."""

    order: Tensor

    def __init__(self, order: Tensor) -> None:
        super().__init__()
        self.register_buffer("order", order)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.index_select(1, self.order), x.new_zeros(())

    def invert(self, y: Tensor) -> Tensor:
        return y.index_select(1, self.order.argsort())


class Coupling(nn.Module):
    """The first half of the channels moves the second."""

    def __init__(self, channels: int, width: int, sides: int, is_affine: bool) -> None:
        super().__init__()
        self._is_affine = is_affine
        self.first, self.middle = (
            Convolution(channels // 2, width, 3, sides),
            Convolution(width, width, 1, sides),
        )
        self.last = Convolution(width, channels if is_affine else channels // 2, 3, sides, is_zero=True)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        kept, moved = x.chunk(2, dim=1)
        shift, log_scale = self._move(kept)
        return torch.cat([kept, (moved + shift) * log_scale.exp()], dim=1), log_scale.flatten(1).sum(1)

    def invert(self, y: Tensor) -> Tensor:
        kept, moved = y.chunk(2, dim=1)
        shift, log_scale = self._move(kept)
        return torch.cat([kept, moved * (-log_scale).exp() - shift], dim=1)

    def _move(self, kept: Tensor) -> tuple[Tensor, Tensor]:
        layout = torch.channels_last if kept.ndim == 4 else torch.channels_last_3d  # which convolves faster
        hidden = self.middle(self.first(kept.contiguous(memory_format=layout)).relu_()).relu_()
        out = self.last(hidden).to(kept.dtype).contiguous()
        if self._is_affine:
            return out[:, 0::2], functional.logsigmoid(out[:, 1::2] + 2)
        return out, torch.zeros_like(out)


class Step(nn.Module):
    """One step of a flow: an actnorm, a mixing of the channels, and a coupling."""

    def __init__(self, channels: int, sides: int, settings: GlowSettings) -> None:
        super().__init__()
        self.norm = ActNorm(channels, sides)
        self.mixing: Mixing | Reordering
        if settings.mixing in ("convolution", "lu"):
            self.mixing = (LuMixing if settings.mixing == "lu" else Mixing)(channels)
        else:
            is_shuffled = settings.mixing == "shuffle"
            self.mixing = Reordering(
                torch.randperm(channels) if is_shuffled else torch.arange(channels).flip(0)
            )
        self.coupling = Coupling(channels, settings.width, sides, settings.coupling == "affine")

    def forward(self, x: Tensor, inverts: bool = False) -> tuple[Tensor, Tensor]:
        """Both ways go through here, since FSDP gathers a block's weights only when it is called."""
        total = x.new_zeros(len(x))
        if inverts:
            return self.norm.invert(self.mixing.invert(self.coupling.invert(x))), total
        for layer in (self.norm, self.mixing, self.coupling):
            x, log_det = layer(x)
            total = total + log_det
        return x, total


def _rotation(channels: int) -> Tensor:
    rotation: Tensor = torch.linalg.qr(torch.randn(channels, channels))[0]
    return rotation.contiguous()


def _in_float64(function: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    """Apple's MPS has no float64, so there the CPU does it."""
    wide = (matrix.cpu() if matrix.is_mps else matrix).double()
    return function(wide).to(matrix.dtype).to(matrix.device)


def _mixed(matrix: Tensor, x: Tensor) -> Tensor:
    """A product and not a convolution, which a GPU would round to TF32."""
    return (matrix @ x.flatten(2)).view(x.shape)
