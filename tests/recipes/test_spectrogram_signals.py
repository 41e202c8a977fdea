import math
import random
from itertools import groupby

import numpy as np
import pytest
import torch
from scipy import signal

from onward.recipes.spectrogram.cleaning import without_line_noise
from onward.recipes.spectrogram.model import Reconstructor, pooled
from onward.recipes.spectrogram.pretraining import masked
from onward.recipes.spectrogram.settings import Design, Facts
from onward.recipes.spectrogram.transforms import Superlets, Transform, stft

PAPER = Design(rate=2048)
SMALL = Design(rate=256, transform="superlet", hop=4, bins=20, max_frequency=95.1, orders=(3, 12))


def sine(frequency, rate, length):
    return torch.sin(2 * math.pi * frequency / rate * torch.arange(length, dtype=torch.float64))


@pytest.mark.parametrize(("segment", "hop", "length"), [(400, 50, 10240), (64, 32, 1042), (63, 20, 500)])
def test_the_stft_equals_scipys(segment, hop, length):
    samples = np.random.default_rng(0).normal(size=length)

    ours = stft(torch.from_numpy(samples), Design(rate=1, segment=segment, hop=hop, bins=30))

    np.testing.assert_allclose(
        ours.T, np.abs(signal.stft(samples, nperseg=segment, noverlap=segment - hop)[2][:30]), atol=1e-12
    )


def test_a_unit_sine_fills_three_bins():
    assert stft(sine(51.2, 2048, 10240), PAPER)[100, 8:13].tolist() == pytest.approx(
        [0, 0.25, 0.5, 0.25, 0], abs=1e-9
    )


@pytest.mark.parametrize(("transform", "frames"), [("stft", 186), ("superlet", 195)])
def test_spectrograms_have_the_published_shape_whatever_the_scale(transform, frames):
    made = Transform(Facts(design=Design(rate=2048, transform=transform, orders=(3, 5))), 10240)
    samples = torch.randn(10240, generator=torch.Generator().manual_seed(0))

    assert made(samples).shape == (frames, 40)
    torch.testing.assert_close(made(samples * 1024), made(samples), rtol=0, atol=2e-3)
    torch.testing.assert_close(made(samples + 100), made(samples), rtol=0, atol=0.05)
    with torch.autocast("cpu"):
        assert made(samples).dtype is torch.float32
    assert made(samples * 0).isfinite().all()
    assert made(samples).std(0).mean().item() == pytest.approx(1, abs=0.05)


def test_a_superlet_is_the_weighted_geometric_mean_of_morlet_convolutions():
    samples, superlets = np.random.default_rng(0).normal(size=301), Superlets(SMALL, 301)

    def morlet(frequency, cycles):
        std = cycles / (5 * frequency)
        seconds = np.arange(-int(4 * std * 256), int(4 * std * 256) + 1) / 256
        wavelet = np.exp(-(seconds**2) / (2 * std**2) + 2j * np.pi * frequency * seconds) / (
            std * 256 * np.sqrt(2 * np.pi)
        )
        return np.abs(signal.fftconvolve(samples, wavelet, "same"))[::4]

    found = superlets(torch.from_numpy(samples))

    np.testing.assert_allclose(found[:, 0], morlet(0.1, 3), rtol=1e-3)  # of one order
    order = 3 + 9 * 5 / 19  # in row 5, at 25.1 Hz
    logs = [np.log(morlet(25.1, cycles)) for cycles in (3, 4, 5, 6)]
    np.testing.assert_allclose(found[:, 5], np.exp(np.average(logs, 0, [1, 1, 1, order - 5])), rtol=1e-3)


@pytest.mark.parametrize(("frequency", "seconds"), [(20.1, 1.0), (60.1, 2.5)])
def test_a_superlet_finds_a_burst_at_its_time_and_frequency(frequency, seconds):
    envelope = (-(((torch.arange(1024) / 256 - seconds) * frequency / 3) ** 2)).exp()
    noise = 0.05 * torch.randn(1024, generator=torch.Generator().manual_seed(0))
    superlets = Superlets(SMALL, 1024)

    frame, row = divmod(int(superlets(sine(frequency, 256, 1024) * envelope + noise).argmax()), 20)

    assert superlets.frequencies[row].item() == pytest.approx(frequency)
    assert frame * 4 / 256 == pytest.approx(seconds, abs=4 / 256)


def test_line_noise_and_its_harmonics_go_and_the_rest_stays():
    wanted = sine(20, 1000, 5000).numpy()

    filtered = without_line_noise(wanted + sum(sine(60 * n, 1000, 5000).numpy() for n in (1, 2, 6)), 1000, 60)

    assert np.abs(filtered - wanted)[1000:-1000].max() < 0.01


@pytest.mark.parametrize("is_adaptive", [False, True])
def test_every_changed_cell_is_a_target_and_a_tenth_of_the_bands_is_left_alone(is_adaptive):
    random.seed(0)
    whole = torch.rand(186, 40) + 1

    shown, is_target = map(
        torch.stack, zip(*(masked(whole, 0.02, is_adaptive) for _ in range(300)), strict=True)
    )

    assert is_target[shown != whole].all()
    assert (shown == 0)[is_target].float().mean().item() == pytest.approx(0.8, abs=0.04)
    assert (shown == whole)[is_target].float().mean().item() == pytest.approx(0.1, abs=0.03)


def runs_in(flags):
    return {len(list(run)) for flag, run in groupby(flags.tolist()) if flag}


def test_fixed_bands_span_1_to_5_frames_and_1_to_2_bins_and_never_touch():
    random.seed(0)

    _, is_target = masked(torch.ones(500, 200), 0.3, False)

    assert (runs_in(is_target.all(1)), runs_in(is_target.all(0))) == ({1, 2, 3, 4, 5}, {1, 2})


def test_adaptive_bands_are_long_at_low_frequencies_and_high_at_high_ones(monkeypatch):
    draws = iter([0, 0, *[1] * 10, *[1] * 39, 0, 0])  # one time band, and one frequency band in the last row
    monkeypatch.setattr(random, "random", lambda: next(draws, 1))
    monkeypatch.setattr(random, "randint", lambda *_: 1)

    _, is_target = masked(torch.ones(40, 40), 0.5, True)

    reach = [int(max(1, 200 / (25 + f))) for f in np.linspace(0.01, 250, 40)]
    assert is_target.sum(0).tolist() == [2 * r + 1 for r in reach[:-1]] + [40]
    assert reach[0] == 7


def test_the_default_model_has_the_published_size_and_pools_the_ten_central_frames():
    with torch.device("meta"):
        model = Reconstructor(PAPER, 0.1)

    assert sum(parameter.numel() for parameter in model.parameters()) == 43_183_144
    assert pooled(torch.arange(186.0).view(1, -1, 1), 10).item() == np.mean(range(88, 98))
