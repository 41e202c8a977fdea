"""Between bytes and the real numbers that a flow models."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_SHIFT, _TURN, _ZOOM, _SHEAR = 0.1, math.radians(15), 0.1, 0.05


def dequantised(pixels: Tensor, bits: int, has_noise: bool = True) -> Tensor:
    """From -0.5 to 0.5. Without noise, each value is in the middle of its bin."""
    levels = (pixels >> (8 - bits)).float()
    return (levels + (torch.rand_like(levels) if has_noise else 0.5)) / (1 << bits) - 0.5


def quantised(x: Tensor, bits: int) -> Tensor:
    levels = ((x.nan_to_num() + 0.5) * (1 << bits)).floor().clamp(0, (1 << bits) - 1)
    return levels.to(torch.uint8) << (8 - bits)


def bits_per_dimension(nats: Tensor, x: Tensor, bits: int) -> Tensor:
    """From each example's negative log-density to a bound on that of its discrete pixels."""
    return nats / (x[0].numel() * math.log(2)) + bits


def viewable(pixels: Tensor) -> Tensor:
    """From 0 to 1. A volume is shown by its middle slice."""
    return (pixels[:, :, pixels.shape[2] // 2] if pixels.ndim == 5 else pixels) / 255


def augmented(images: list[Tensor], is_affine: bool) -> list[Tensor]:
    """The same move for each of a pair. No pixel is blended, so the values keep their distribution."""
    across, down, turn, zoom, shear, flip = (torch.rand(6) * 2 - 1).tolist()
    matrix = torch.eye(2)
    if is_affine:
        cos, sin = math.cos(turn * _TURN), math.sin(turn * _TURN)
        skew = torch.tensor([[math.copysign(1, flip), shear * _SHEAR], [0, 1]])
        matrix = torch.tensor([[cos, -sin], [sin, cos]]) @ skew * (1 + zoom * _ZOOM)
    move = torch.cat([matrix, torch.tensor([[across], [down]]) * 2 * _SHIFT], dim=1)  # a side is 2 long
    grid = functional.affine_grid(move[None], [1, *images[0].shape], align_corners=False)
    return [
        functional.grid_sample(each[None].float(), grid, "nearest", "border", False)[0].byte()
        for each in images
    ]
