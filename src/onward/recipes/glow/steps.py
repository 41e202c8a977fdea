"""A flow's invertible layers. `forward` also gives the log-determinant, and `invert` undoes it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from onward.recipes.glow.convolutions import ActNorm, Convolution
from onward.recipes.glow.settings import GlowSettings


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
            return _mixed(_in_float64(torch.inverse, self.matrix()[0]).to(y.dtype), y)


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
