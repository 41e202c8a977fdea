"""From a window's samples to its z-scored spectrogram, of shape [frames, frequencies]."""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from onward import OnwardError
from onward.recipes.spectrogram.settings import Design, Facts

_LOWEST_FREQUENCY = 0.1
_CYCLES_PER_STD, _REACH = 5, 4  # a wavelet of c cycles has a std of c / 5 periods, and ends 4 of those out
_QUIETEST = 1e-12


class Transform:
    """Turn a window's samples into its z-scored spectrogram."""

    def __init__(self, facts: Facts, length: int) -> None:
        """For windows of `length` samples."""
        self._design, self._length = (design := facts.design), length
        self._means, self._stds = torch.tensor(facts.means), torch.tensor(facts.stds)
        frames = -(-length // design.hop) + (design.transform == "stft")
        if frames - 2 * design.trimmed < 2:
            raise OnwardError(
                f"A window of {length} samples has {frames} frames, and {design.trimmed} are trimmed from "
                "each end. Raise task.window, or lower task.hop or task.trim."
            )

    def __call__(self, samples: Tensor) -> Tensor:
        design = self._design
        if design.zscore == "training":
            return (self.log_magnitudes(samples) - self._means) / self._stds
        if design.transform == "stft":  # in BrainBERT's order
            return self._trimmed(zscored(self._magnitudes(samples)))
        return zscored(self._trimmed(self._magnitudes(samples)))

    def log_magnitudes(self, samples: Tensor) -> Tensor:
        magnitudes = self._trimmed(self._magnitudes(samples))
        # A flat stretch must not lie dozens of deviations from all the rest.
        return (magnitudes + (magnitudes.mean() * 1e-4).clamp(min=_QUIETEST)).log()

    def _magnitudes(self, samples: Tensor) -> Tensor:
        samples = samples - samples.mean()  # an offset would make a step at each padded end
        with torch.autocast("cpu", enabled=False):
            return (
                stft(samples, self._design) if self._design.transform == "stft" else self._superlets(samples)
            )

    def _trimmed(self, frames: Tensor) -> Tensor:
        return frames[self._design.trimmed : len(frames) - self._design.trimmed]

    @cached_property
    def _superlets(self) -> "Superlets":
        return Superlets(self._design, self._length)


def stft(samples: Tensor, design: Design) -> Tensor:
    """The magnitudes of `scipy.signal.stft` at its defaults: zeros at both ends, and up to a whole frame."""
    half, window = design.segment // 2, torch.hann_window(design.segment, dtype=samples.dtype)
    spare = -(len(samples) + 2 * half - design.segment) % design.hop
    frames = functional.pad(samples, (half, half + spare)).unfold(0, design.segment, design.hop)
    magnitudes: Tensor = torch.fft.rfft(frames * window)[:, : design.bins].abs()
    return magnitudes / window.sum()


class Superlets:
    """At each frequency, the geometric mean of Morlet transforms of rising cycles (Moca et al., 2021)."""

    def __init__(self, design: Design, length: int) -> None:
        self._hop, self._frames = design.hop, -(-length // design.hop)
        self._size = 2 * self._frames * design.hop  # long enough for no lag to wrap around
        seconds = torch.fft.fftfreq(self._size, dtype=torch.float64) * (self._size / design.rate)
        self.frequencies = torch.linspace(
            _LOWEST_FREQUENCY, design.max_frequency, design.bins, dtype=torch.float64
        )
        orders = torch.linspace(*design.orders, design.bins, dtype=torch.float64)
        spectra, weights = [], []
        for row, (frequency, order) in enumerate(
            zip(self.frequencies.tolist(), orders.tolist(), strict=True)
        ):
            for cycles in range(math.floor(design.orders[0]), math.ceil(order) + 1):
                std = cycles / (_CYCLES_PER_STD * frequency)
                envelope = (-((seconds / std) ** 2) / 2).exp() * (seconds.abs() <= _REACH * std)
                wavelet = torch.polar(
                    envelope / (std * design.rate * math.sqrt(2 * math.pi)), 2 * math.pi * frequency * seconds
                )
                spectra.append(torch.fft.fft(wavelet).to(torch.complex64).view(design.hop, -1).T)
                weights.append(
                    torch.zeros(design.bins).index_fill(0, torch.tensor(row), min(1, order + 1 - cycles))
                )
        self._spectra = torch.stack(spectra, dim=1)
        self._weights = functional.normalize(torch.stack(weights), p=1, dim=0)

    def __call__(self, samples: Tensor) -> Tensor:
        # To keep every hop-th sample is to fold the spectrum, which shortens the inverse transforms.
        spectrum = torch.fft.fft(samples.float(), self._size).view(self._hop, -1).T
        folded = (self._spectra @ spectrum[:, :, None])[..., 0] / self._hop
        responses: Tensor = torch.fft.ifft(folded, dim=0)[: self._frames].abs()
        return (responses.clamp(min=torch.finfo().tiny).log() @ self._weights).exp()


def zscored(magnitudes: Tensor) -> Tensor:
    """Each frequency over the window's own frames."""
    std, mean = torch.std_mean(magnitudes.double(), dim=0, correction=0)
    return ((magnitudes - mean) / torch.where(std > 0, std, 1)).to(magnitudes.dtype)
