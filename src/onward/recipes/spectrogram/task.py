"""The task that the trainer runs."""

from collections.abc import Mapping
from dataclasses import dataclass

from onward import Task
from onward.recipes.common.modes import ByMode
from onward.recipes.spectrogram.fine_tuning import FineTuning
from onward.recipes.spectrogram.pretraining import Pretraining
from onward.recipes.spectrogram.settings import SpectrogramSettings


@dataclass
class Spectrogram(SpectrogramSettings, ByMode):
    """Pre-train a Transformer on masked spectrograms of neural recordings, or fine-tune one to classify."""

    def unused_fields(self) -> Mapping[str, str]:
        unused = {
            f"{split}_size": f"task.{split} names the recordings"
            for split in ("valid", "test")
            if getattr(self, split)
        }
        if self.mode == "pretrain":
            unused["embeddings"] = "task.mode is pretrain, which always predicts embeddings"
        if not self.events:
            unused |= dict.fromkeys(("header", "separator", "quoted"), "task.events is not set")
        if self.at_events:
            unused["stride"] = "task.at_events centres every window on an event"
        return unused

    def _choose_mode(self) -> Task:
        return Pretraining(self) if self.mode == "pretrain" else FineTuning(self)
