"""Finds the channels that hold no neural signal, or that would spoil a reference."""

import glob
import re
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onward.recipes.spectrogram.formats import Channel, Samples, is_voltage
from onward.recipes.spectrogram.settings import SpectrogramSettings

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


class _Measured(NamedTuple):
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
