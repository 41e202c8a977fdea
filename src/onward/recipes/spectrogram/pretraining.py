"""The mode that learns to fill in the masked parts of a spectrogram."""

import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from onward import Loss
from onward.recipes.spectrogram.mode import Batch, Examples, Mode
from onward.recipes.spectrogram.model import Reconstructor, pooled

_PICTURES = 4
_WHITE = 3.0  # the z-score that is drawn white
_LEAST_WIDTH = 256  # pixels

_MOST_FRAMES, _MOST_BINS = 5, 2
# BrainBERT's constants for adaptive masks. They take the rows to span these frequencies, whatever they do.
_ROWS_SPAN = (0.01, 250)
_LEAST_GAP, _MARGIN = 16, 7

Band = tuple[int, int, int, NDArray[np.bool_] | bool]
"""Its axis, its start and stop there, and which of the cells between those it takes."""


class Pretraining(Mode):
    """Train a model to fill in the masked parts of a spectrogram."""

    _shown: Examples | None = None

    def defaults(self) -> Mapping[str, Any]:
        return {
            "steps": 400_000,
            "batch_size": 256,
            "optimizer": {
                "name": "lamb",
                "lr": 1e-4,
                "eps": 1e-6,
                "weight_decay": 0,
                "clip": 1.0,
                "options": {"debias": False, "max_norm": 10},
            },
            "schedule": {"name": "step", "warmup": 0.025, "every": 0.01, "factor": 0.99},
            "eval": {"every": 1000},
            "samples": {"every": 1000},
            **self._warm_start(only=[]),
        }

    def data(self, split: str) -> Examples | None:
        if (windows := self._windows(split)) is None:
            return None
        windows, left_out = self._at_most_train_size(split, windows, np.zeros(len(windows)))
        examples = Examples(windows, self._facts, self._masked)
        self._add_to_overview(split, examples, left_out=left_out)
        if split != "test":  # validation is asked for after training, and so is shown if there is any
            self._shown = examples
        return examples

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {name: cells.sum() for name, cells in _scored_cells(batch).items()}

    def model(self) -> nn.Module:
        return Reconstructor(self._design, self._settings.dropout)

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        errors = (model(batch["input"]) - batch["target"]).abs()
        sums = {name: (errors * cells).sum() for name, cells in _scored_cells(batch).items()}
        terms = sums | {"content": self._settings.content_weight * sums["content"]}
        if model.training:
            return Loss(terms)
        # Beside a guess that needs no model, on the cells that really were hidden.
        is_hidden, target = batch["input"] != batch["target"], batch["target"]
        means = (target * ~is_hidden).sum(1, keepdim=True) / (~is_hidden).sum(1, keepdim=True).clamp(min=1)
        measured = {"cells": 1, "hidden_error": errors, "hidden_error_of_mean": (means - target).abs()}
        return Loss(
            terms, outputs={name: (values * is_hidden).sum((1, 2)) for name, values in measured.items()}
        )

    def metrics(self, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        cells = max(1, int(outputs["cells"].sum()))
        return {name: float(sums.double().sum()) / cells for name, sums in outputs.items() if name != "cells"}

    def sample(self, model: nn.Module) -> dict[str, Tensor]:
        """From the top: the waveform, its spectrogram, the mask, the input, and the reconstruction."""
        assert self._shown
        rows = torch.linspace(0, len(self._shown) - 1, _PICTURES).long().tolist()
        batch = self.collate([self._shown[row] for row in rows])
        rebuilt = model(batch["input"].to(next(model.parameters()).device)).cpu()
        panels = [
            batch["target"],
            (batch["is_target"] * 2 - 1) * _WHITE,
            batch["input"],
            rebuilt.where(batch["is_target"], batch["input"]),
        ]
        zoom = -(-_LEAST_WIDTH // rebuilt.shape[1])
        drawn = [
            (p.mT.flip(1) / (2 * _WHITE) + 0.5).repeat_interleave(zoom, 2).repeat_interleave(2, 1)
            for p in panels
        ]
        waves = torch.stack([_plotted(self._shown.windows.samples(row), *drawn[0].shape[1:]) for row in rows])
        framed = [nn.functional.pad(panel, [4, 4, 1, 1], value=1) for panel in (waves, *drawn)]
        return {"reconstruction": torch.cat(framed, dim=1)[:, None]}

    def predict(self, model: Any, batch: Batch) -> dict[str, Tensor | Sequence[Any]]:
        return {
            "embedding": pooled(model.backbone(batch["spectrogram"]), self._settings.pool),
            **self._places(batch),
        }

    def _masked(self, _: int, spectrogram: Tensor) -> dict[str, Tensor]:
        shown, is_target = masked(spectrogram, self._settings.mask_rate, self._design.transform == "superlet")
        return {"input": shown, "target": spectrogram, "is_target": is_target}


def _scored_cells(batch: Batch) -> dict[str, Tensor]:
    """Most cells are near 0, so those that stand out count a second time, or 0 would be a good answer."""
    return {"l1": batch["is_target"], "content": batch["is_target"] & (batch["target"].abs() > 1)}


def _plotted(samples: Tensor, height: int, width: int) -> Tensor:
    levels = (samples.max() - samples) / (samples.max() - samples.min()).clamp(min=1e-30) * (height - 1)
    top, bottom = (sign * nn.functional.adaptive_max_pool1d(sign * levels[None], width) for sign in (-1, 1))
    rows = torch.arange(height)[:, None]
    return ((rows < top.floor()) | (rows > bottom.ceil())).float()


def masked(spectrogram: Tensor, rate: float, is_adaptive: bool) -> tuple[Tensor, Tensor]:
    """Give the model's input and where its targets are. Of the bands, 80% are zeroed and 10% replaced."""
    whole = spectrogram.numpy()
    shown, is_target = whole.copy(), np.zeros(whole.shape, np.bool_)
    for axis, start, stop, cells in (_adaptive if is_adaptive else _fixed)(len(whole), whole.shape[1], rate):
        source, into, marks = (np.moveaxis(array, axis, 0) for array in (whole, shown, is_target))
        marks[start:stop] |= cells
        if (fate := random.random()) < 0.8:
            np.copyto(into[start:stop], 0, where=cells)
        elif fate < 0.9:
            elsewhere = random.randrange(len(source) - (stop - start) + 1)
            np.copyto(into[start:stop], source[elsewhere : elsewhere + stop - start], where=cells)
    return torch.from_numpy(shown), torch.from_numpy(is_target)


def _fixed(frames: int, bins: int, rate: float) -> Iterator[Band]:
    for axis, length, most in ((0, frames, _MOST_FRAMES), (1, bins, _MOST_BINS)):
        free = 0
        for start in range(length - most):
            if start >= free and random.random() < rate:
                stop = start + random.randint(1, most)
                free = stop + 1  # so that the next does not touch it
                yield axis, start, stop, True


def _adaptive(frames: int, bins: int, rate: float) -> Iterator[Band]:
    """A superlet is blurred in time at low frequencies, and in frequency at high ones. So are these."""
    cells, free = _time_band(bins, random.randint(1, 2)), _MARGIN
    for centre in range(_MARGIN, frames - _MARGIN):
        if centre >= free and random.random() < rate:
            free = centre + _LEAST_GAP
            yield 0, centre - _MARGIN, centre + _MARGIN + 1, cells
    for row, frequency in enumerate(np.linspace(*_ROWS_SPAN, bins)):
        if random.random() < rate:
            yield 1, row, min(bins, row + max(1, int(4.9 * frequency / _ROWS_SPAN[1]))), True


@cache
def _time_band(bins: int, least_reach: int) -> NDArray[np.bool_]:
    reach = np.floor(np.maximum(least_reach, 200 / (25 + np.linspace(*_ROWS_SPAN, bins))))
    cells: NDArray[np.bool_] = np.abs(np.arange(-_MARGIN, _MARGIN + 1))[:, None] <= reach
    return cells
