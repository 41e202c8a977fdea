"""Chooses, resamples, re-references and filters a recording's channels, with a few in memory at a time."""

import glob
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from onward import OnwardError
from onward.recipes.common import needed
from onward.recipes.common.folders import Entry
from onward.recipes.spectrogram.formats import Channel, Samples, channels_of, damage_of, is_voltage
from onward.recipes.spectrogram.settings import SpectrogramSettings

_HARMONICS, _QUALITY = 6, 30

_MARKER = re.compile(
    r"(?<![a-z])(status|trig(ger)?|mark(er)?|mrk|mkr|event|stim(ulus)?|annotation|sync)s?(?![a-z])"
    r"|^sti ?[0-9]{3}$",
    re.IGNORECASE,
)
_OTHER_SENSOR = re.compile(
    r"(?<![a-z])([hvlr]?eog|ecg|ekg|emg|resp(iration)?|s[ap]o2|pleth|pulse|photic)(?![a-z])", re.IGNORECASE
)
_FEWEST_STEPS, _MOST_LEVELS = 4, 32
_SHORTEST_STEP = 10  # samples, on average
_LOUDER = 100


@dataclass
class Notes:
    """What was learnt of a recording while it was read. It does not name the file, which may move."""

    channels: list[str] = field(default_factory=list)
    """All that it has, chosen or not."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """By a noun and the words that follow it."""
    faults: list[str] = field(default_factory=list)
    start: float = 0.0
    """Of the part that was read, in seconds."""


class Part(NamedTuple):
    """A stretch of a recording, in shares of its length."""

    start: float = 0.0
    stop: float = 1.0

    def __str__(self) -> str:
        return f"the part from {100 * self.start:.4g}% to {100 * self.stop:.4g}%"


WHOLE = Part()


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
    entry: Entry, part: Part, rate: float, settings: SpectrogramSettings, notes: Notes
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
        # Cut first, or the filters would carry samples of one split into another.
        start, stop = (round(share * len(samples)) for share in part)
        if start == stop:
            raise OnwardError(f"{entry} has {len(samples)} samples, too few to split. Give a longer one.")
        notes.start = start / (own_rate := channel.rate or settings.rate or rate)
        return _resampled(samples[start:stop], own_rate, rate)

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


class _Measured(NamedTuple):
    """The statistics by which a channel is judged to hold a neural signal or not."""

    channel: Channel
    deviation: float
    is_stepwise: bool
    only_rises: bool


class Screening:
    """Of one recording."""

    def __init__(self, settings: SpectrogramSettings) -> None:
        self._settings = settings
        self._measured: dict[Channel, _Measured] = {}

    def measure(self, channel: Channel, samples: Samples) -> None:
        if channel not in self._measured:
            steps = samples[1:][samples[1:] != samples[:-1]]
            is_rare = _FEWEST_STEPS <= len(steps) <= len(samples) / _SHORTEST_STEP
            self._measured[channel] = _Measured(
                channel,
                float(samples.std()) if len(steps) else 0.0,
                is_stepwise=is_rare and len(np.unique(steps)) <= _MOST_LEVELS,
                only_rises=len(samples) > _MOST_LEVELS and bool((samples[1:] > samples[:-1]).all()),
            )

    def faults(self) -> Iterator[str]:
        """In words that follow the file's name. A channel that task.channels names in full is meant."""
        everything = self._measured.values()
        if not (deviations := [each.deviation for each in everything if each.deviation]):
            yield "has no channel whose samples vary. Remove it, or check task.channels."
            return
        meant = {pattern.lower().rstrip(".") for pattern in self._settings.channels}
        has_volts = any(is_voltage(each.channel.unit) for each in everything)
        usual = statistics.median_low(deviations)
        reasons = {
            each.channel.name: reason
            for each in everything
            if each.channel.name.lower() not in meant and (reason := self._reason(each, usual, has_volts))
        }
        if reasons:
            found = ", and ".join(f"the channel {name!r}, which {reason}" for name, reason in reasons.items())
            use = "taken into the reference" if self._settings.reference else "read as a neural signal"
            patterns = [*self._settings.channels, *(f"-{glob.escape(name)}" for name in reasons)]
            yield f'has {found}. That would be {use}. Leave it out with "task.channels={patterns}".'

    def _reason(self, measured: _Measured, usual: float, has_volts: bool) -> str | None:
        channel = measured.channel
        if _MARKER.search(channel.name):
            return "is named as a marker"
        if measured.is_stepwise:
            return "steps between a few levels as a marker does"
        if measured.only_rises:
            return "only rises as a clock does"
        if self._settings.reference is None:
            return None
        if _OTHER_SENSOR.search(channel.name):
            return "is named as another kind of sensor"
        if has_volts and channel.unit and not is_voltage(channel.unit):
            return f"is in {channel.unit} and not in volts"
        if self._settings.reference == "average" and measured.deviation > _LOUDER * usual:
            return f"is {measured.deviation / usual:,.0f} times as large as the median channel"
        return None
