"""Masked-spectrogram pre-training on neural recordings (BrainBERT), and fine-tuning.

`formats` (with `matlab`) reads a file's channels, which `cleaning` filters and `recordings` caches and
splits. `windows` cuts them, around events if there are any, and `transforms` makes the spectrograms. The
`model` learns to fill in masks in `pretraining`, and to classify in `fine_tuning`. Both build on `mode`.
"""

from dataclasses import dataclass

from onward import Task
from onward.recipes.common.modes import ByMode
from onward.recipes.spectrogram.fine_tuning import FineTuning
from onward.recipes.spectrogram.pretraining import Pretraining
from onward.recipes.spectrogram.settings import SpectrogramSettings


@dataclass
class Spectrogram(SpectrogramSettings, ByMode):
    """Pre-train a Transformer on masked spectrograms of neural recordings, or fine-tune one to classify."""

    def _choose_mode(self) -> Task:
        return Pretraining(self) if self.mode == "pretrain" else FineTuning(self)
