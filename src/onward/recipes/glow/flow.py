"""The multi-scale bijection between an image and its latents."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from onward.recipes.glow.settings import GlowSettings
from onward.recipes.glow.steps import Logit, Step

Prior = Callable[[int, Tensor | None], tuple[Tensor, Tensor]]
"""A level's mean and log standard deviation, given the half that goes on to the next. The top has none."""


class Encoded(NamedTuple):
    nats: Tensor
    """Each example's negative log-density."""
    latents: list[Tensor]
    standardised: list[Tensor]


class Flow(nn.Module):
    def __init__(self, shape: Sequence[int], settings: GlowSettings) -> None:
        super().__init__()
        self.logit = Logit(settings.logit) if settings.logit else None
        self.levels = nn.ModuleList()
        self.shapes: list[tuple[int, ...]] = []
        """Of each level's latent."""
        channels, *sides = shape
        for level, depth in enumerate(settings.depths, start=1):
            channels, sides = channels * 2 ** len(sides), [side // 2 for side in sides]
            self.levels.append(nn.ModuleList(Step(channels, len(sides), settings) for _ in range(depth)))
            channels //= 1 if level == settings.levels else 2
            self.shapes.append((channels, *sides))

    def encode(self, x: Tensor, prior: Prior) -> Encoded:
        x, log_det = self.logit(x) if self.logit else (x, x.new_zeros(len(x)))
        nats, latents, standardised = -log_det, [], []
        for level, steps in enumerate(self.levels):
            x = _squeezed(x)
            for step in steps.children():
                x, log_det = step(x)
                nats = nats - log_det
            is_top = level == len(self.levels) - 1
            x, latent = (x, x) if is_top else x.chunk(2, dim=1)
            mean, log_std = (part.to(x.dtype) for part in prior(level, None if is_top else x))
            noise = (latent - mean) * (-log_std).exp()
            nats = nats + (noise.square() / 2 + log_std + math.log(2 * math.pi) / 2).flatten(1).sum(1)
            latents.append(latent)
            standardised.append(noise)
        return Encoded(nats, latents, standardised)

    def decode(self, standardised: Sequence[Tensor], prior: Prior) -> Tensor:
        x = None
        for level, noise in reversed(list(enumerate(standardised))):
            mean, log_std = (part.to(noise.dtype) for part in prior(level, x))
            latent = mean + noise * log_std.exp()
            x = latent if x is None else torch.cat([x, latent], dim=1)
            for step in reversed(list(self.levels[level].children())):
                x, _ = step(x, inverts=True)
            x = _unsqueezed(x)
        assert x is not None
        return self.logit.invert(x) if self.logit else x

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def unflattened(self, flat: Tensor) -> list[Tensor]:
        """The latents of each level from one row for each example, with the top last."""
        parts = flat.split(list(map(math.prod, self.shapes)), dim=1)
        return [part.reshape(-1, *shape) for part, shape in zip(parts, self.shapes, strict=True)]


def flattened(latents: Sequence[Tensor]) -> Tensor:
    return torch.cat([latent.flatten(1) for latent in latents], dim=1)


def standard_normal(_: int, __: Tensor | None) -> tuple[Tensor, Tensor]:
    return torch.zeros(()), torch.zeros(())


def _squeezed(x: Tensor) -> Tensor:
    """Each block of 2 along every side goes into the channels."""
    count, channels, *sides = x.shape
    blocks = x.reshape(count, channels, *(part for side in sides for part in (side // 2, 2)))
    order = [0, 1, *range(3, blocks.ndim, 2), *range(2, blocks.ndim, 2)]
    return blocks.permute(order).reshape(count, -1, *(side // 2 for side in sides))


def _unsqueezed(x: Tensor) -> Tensor:
    count, _, *sides = x.shape
    blocks = x.reshape(count, -1, *[2] * len(sides), *sides)
    order = [0, 1, *(axis for at in range(2, 2 + len(sides)) for axis in (at + len(sides), at))]
    return blocks.permute(order).reshape(count, -1, *(side * 2 for side in sides))
