"""The task that the trainer runs."""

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
