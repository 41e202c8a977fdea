"""Flows with their priors: Glow (Kingma and Dhariwal, 2018) and DUAL-GLOW (Sun et al., 2019)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from onward.recipes.glow.convolutions import Convolution, ZeroLinear
from onward.recipes.glow.flow import Encoded, Flow, Prior, standard_normal
from onward.recipes.glow.settings import GlowSettings

_LABEL_READER_WIDTH = 32


class GlowModel(nn.Module):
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
