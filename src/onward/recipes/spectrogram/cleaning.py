"""Chooses, resamples, re-references and filters a recording's channels, with a few in memory at a time."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from fractions import Fraction

import numpy as np

from onward import OnwardError
from onward.recipes.common.extras import needed
from onward.recipes.common.folders import Entry
from onward.recipes.spectrogram.formats import Channel, Samples, channels_of, damage_of
from onward.recipes.spectrogram.screening import Screening
from onward.recipes.spectrogram.settings import SpectrogramSettings

_HARMONICS, _QUALITY = 6, 30


@dataclass
class Notes:
    """What was learnt of a recording while it was read. It does not name the file, which may move."""

    channels: list[str] = field(default_factory=list)
    """All that it has, chosen or not."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """By a noun and the words that follow it."""
    faults: list[str] = field(default_factory=list)


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern is about this channel, be it to choose it or, after a minus, to leave it out."""
    return fnmatchcase(name.lower(), pattern.lower().removeprefix("-").rstrip("."))


def chosen_channels(entry: Entry, settings: SpectrogramSettings, notes: Notes) -> list[Channel]:
    channels = channels_of(entry, settings.encoding, notes.passed_over)
    unwanted = [pattern for pattern in settings.channels if pattern.startswith("-")]
    wanted = [pattern for pattern in settings.channels if pattern not in unwanted] or ["*"]
    chosen = [
        c
        for c in channels
        if any(matches(c.name, p) for p in wanted) and not any(matches(c.name, p) for p in unwanted)
    ]
    notes.channels = [channel.name for channel in channels]
    notes.passed_over["channel that task.channels leaves out"] += len(channels) - len(chosen)
    if not chosen:
        names = ", ".join(channel.name for channel in channels[:30])
        raise OnwardError(f"{entry} has no channel that task.channels matches. It has: {names or 'none'}.")
    return chosen


def cleaned(
    entry: Entry, rate: float, settings: SpectrogramSettings, notes: Notes
) -> Iterator[tuple[str, Samples]]:
    """`notes` are complete after the last channel."""
    screening = Screening(settings)

    def read(channel: Channel) -> Samples:
        if channel.rate is None and settings.rate is None:
            raise unknown_rate(entry)
        if not np.isfinite(samples := channel.read()).all():
            at = np.flatnonzero(~np.isfinite(samples))[0]
            raise OnwardError(
                f"{entry}: sample {at} of channel {channel.name} is not finite. Cut it out or fill it in."
            )
        screening.measure(channel, samples)
        return _resampled(samples, channel.rate or settings.rate or rate, rate)

    channels = chosen_channels(entry, settings, notes)
    if settings.reference == "neighbours":
        triples = _with_neighbours(entry, channels)
        notes.passed_over["channel without both neighbours"] += len(channels) - len(triples)
        referenced = (
            (middle.name, _minus(read(middle), _mean([read(below), read(above)])))
            for below, middle, above in triples
        )
    elif settings.reference == "average":
        if len(channels) < 2:
            raise OnwardError(
                f"{entry} has one channel, so task.reference=average would leave nothing. Unset it."
            )
        average = read(channels[0])
        for number, channel in enumerate(channels[1:], start=2):
            average = average[: len(change := _minus(read(channel), average))] + change / number
        referenced = ((channel.name, _minus(read(channel), average)) for channel in channels)
    else:
        referenced = ((channel.name, read(channel)) for channel in channels)
    for name, samples in referenced:
        hum = settings.line_frequency
        yield name, without_line_noise(samples, rate, hum) if hum else samples
    notes.faults = damage_of(entry, notes.passed_over) or list(screening.faults())


def without_line_noise(samples: Samples, rate: float, line_frequency: float) -> Samples:
    """A notch at each harmonic, run both ways so that nothing is delayed."""
    signal = needed("scipy.signal", "spectrogram")
    if line_frequency >= rate / 2:
        raise OnwardError(
            f"task.line_frequency is {line_frequency:g}, beyond what {rate:g} Hz can hold. Unset it."
        )
    harmonics = [line_frequency * n for n in range(1, _HARMONICS + 1) if line_frequency * n < rate / 2]
    notches = [np.concatenate(signal.iirnotch(frequency, _QUALITY, rate)) for frequency in harmonics]
    filtered: Samples = signal.sosfiltfilt(notches, samples, padlen=min(len(samples) - 1, math.ceil(rate)))
    return filtered


def unknown_rate(entry: Entry) -> OnwardError:
    return OnwardError(
        f"{entry} does not tell its sampling rate. Set task.rate in Hz, or remove it if it is no recording."
    )


def _resampled(samples: Samples, rate: float, wanted: float) -> Samples:
    if (ratio := Fraction(wanted / rate).limit_denominator(10_000)) == 1:
        return samples
    resample = needed("scipy.signal", "spectrogram").resample_poly
    resampled: Samples = resample(samples, max(1, ratio.numerator), ratio.denominator, padtype="mean")
    return resampled


def _minus(samples: Samples, reference: Samples) -> Samples:
    """Resampling may leave one channel a sample longer than another."""
    return samples[: len(reference)] - reference[: len(samples)]


def _mean(pair: list[Samples]) -> Samples:
    return _minus(pair[0], -pair[1]) / 2


def _with_neighbours(entry: Entry, channels: list[Channel]) -> list[tuple[Channel, Channel, Channel]]:
    """A name is a shaft and a contact's number, as in LT3. A contact without both neighbours is left out."""
    named = (
        (re.fullmatch(r"(.*?)0*([0-9]{1,9})(-ref)?", channel.name.lower()), channel) for channel in channels
    )
    contacts = {(match[1], int(match[2])): channel for match, channel in named if match}
    triples = [
        (contacts[shaft, number - 1], channel, contacts[shaft, number + 1])
        for (shaft, number), channel in contacts.items()
        if (shaft, number - 1) in contacts and (shaft, number + 1) in contacts
    ]
    if not triples:
        raise OnwardError(
            f"{entry} has no channel between two neighbours, as LT2 is between LT1 and LT3. "
            "Rename the channels, or change task.reference."
        )
    return triples
