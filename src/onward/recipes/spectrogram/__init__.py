"""Masked-spectrogram pre-training on neural recordings (BrainBERT), and fine-tuning.

`formats` and `text` read a file's channels, which `cleaning` filters and `recordings` caches and splits.
`windows` cuts them, around `events` if there are any, and `transforms` makes the spectrograms. The `model`
learns to fill in `masks` in `pretraining`, and to classify in `fine_tuning`, over what those share in `mode`.
"""

from onward.recipes.spectrogram.task import Spectrogram

__all__ = ["Spectrogram"]
