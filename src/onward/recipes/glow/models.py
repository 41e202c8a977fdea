"""Flows with their priors: Glow (Kingma and Dhariwal, 2018) and DUAL-GLOW (Sun et al., 2019)."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from onward.recipes.glow.layers import Convolution, Logit, Step, ZeroLinear
from onward.recipes.glow.settings import GlowSettings

Prior = Callable[[int, Tensor | None], tuple[Tensor, Tensor]]
"""A level's mean and log standard deviation, given the half that goes on to the next. The top has none."""

_LABEL_READER_WIDTH = 32


class Encoded(NamedTuple):
    """What a flow makes of a batch: its likelihood, and each level's latent."""

    nats: Tensor
    """Each example's negative log-density."""
    latents: list[Tensor]
    standardised: list[Tensor]


class Flow(nn.Module):
    """Map an image to its latents and back, through several levels of steps."""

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


class GlowModel(nn.Module):
    """A flow with learnt Gaussian priors, and a classifier if there are classes."""

    def __init__(self, shape: Sequence[int], classes: int, settings: GlowSettings) -> None:
        super().__init__()
        self.flow, self._classes = Flow(shape, settings), classes
        *lower, top = (channels for channels, *_ in self.flow.shapes)
        sides = len(shape) - 1
        self.splits = nn.ModuleList(Convolution(each, 2 * each, 3, sides, is_zero=True) for each in lower)
        self.top = Convolution(1, 2 * top, 3, sides, is_zero=True) if settings.learn_top else None
        if classes:
            self.of_class, self.classifier = ZeroLinear(classes, 2 * top), ZeroLinear(top, classes)

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Encoded:
        return self.flow.encode(x, partial(self._prior, x, labels))

    def decode(self, standardised: Sequence[Tensor], labels: Tensor | None = None) -> Tensor:
        return self.flow.decode(standardised, partial(self._prior, standardised[0], labels))

    def classify(self, encoded: Encoded) -> Tensor:
        logits: Tensor = self.classifier(encoded.latents[-1].flatten(2).mean(2))
        return logits

    def _prior(
        self, like: Tensor, labels: Tensor | None, level: int, kept: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if kept is not None:
            out = self.splits[level](kept)
            return out[:, 0::2], out[:, 1::2]
        channels, *sides = self.flow.shapes[-1]
        out = self.top(like.new_zeros(1, 1, *sides)) if self.top else like.new_zeros(1, 2 * channels, *sides)
        if labels is not None:
            out = out + _everywhere(self.of_class(label_vectors(labels, self._classes).to(like.dtype)), like)
        return out[:, :channels], out[:, channels:]


class DualGlow(nn.Module):
    """The observed image's latents, and a label, give the means of the target's."""

    def __init__(self, shapes: Sequence[Sequence[int]], classes: int, settings: GlowSettings) -> None:
        super().__init__()
        self.observed, self.target = (Flow(shape, settings) for shape in shapes)
        convolution = nn.Conv3d if settings.volumes else nn.Conv2d
        widths = [
            (given[0], wanted[0])
            for given, wanted in zip(self.observed.shapes, self.target.shapes, strict=True)
        ]
        self.means = nn.ModuleList(convolution(given, wanted, 5, padding=2) for given, wanted in widths)
        self._classes = classes
        if settings.condition:
            self.of_label = nn.ModuleList(ZeroLinear(classes or 1, wanted) for _, wanted in widths)
            self.readers = nn.ModuleList(
                convolution(wanted, _LABEL_READER_WIDTH, 3, padding=1) for _, wanted in widths
            )
            self.guess = ZeroLinear(_LABEL_READER_WIDTH * len(widths), classes or 1)

    def forward(
        self, observed: Tensor, target: Tensor, labels: Tensor | None = None
    ) -> tuple[Encoded, Encoded]:
        given = self.observed.encode(observed, standard_normal)
        return given, self.target.encode(target, self._prior(given, labels))

    def predict(self, observed: Tensor, labels: Tensor | None, temperature: float) -> Tensor:
        noise = torch.randn(len(observed), self.target.size).to(observed) * temperature
        prior = self._prior(self.observed.encode(observed, standard_normal), labels)
        return self.target.decode(self.target.unflattened(noise), prior)

    def read_label(self, target: Encoded) -> Tensor:
        read = [
            reader(z).relu().flatten(2).mean(2)
            for reader, z in zip(self.readers, target.latents, strict=True)
        ]
        guess: Tensor = self.guess(torch.cat(read, dim=1))
        return guess

    def _prior(self, given: Encoded, labels: Tensor | None) -> Prior:
        def of_level(level: int, _: Tensor | None) -> tuple[Tensor, Tensor]:
            latent = given.latents[level]
            mean = functional.leaky_relu(self.means[level](latent), 0.2)
            if labels is not None:
                vectors = label_vectors(labels, self._classes).to(latent.dtype)
                mean = mean + _everywhere(self.of_label[level](vectors), latent)
            return mean, mean.new_zeros(())

        return of_level


def label_vectors(labels: Tensor, classes: int) -> Tensor:
    """One-hot for classes, and a column for numbers."""
    return labels[:, None] == torch.arange(classes, device=labels.device) if classes else labels[:, None]


def _everywhere(by_channel: Tensor, like: Tensor) -> Tensor:
    return by_channel.view(*by_channel.shape, *[1] * (like.ndim - 2))
