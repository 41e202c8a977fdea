"""What every input is read into: all patients' codes, end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from onward.recipes.common.tables.table import Places

Array = NDArray[Any]


class Source(NamedTuple):
    """Words on the whole file that some patients come from. They hold no id, code or date."""

    amount: str
    columns: str
    passed_over: list[str]


@dataclass(frozen=True, repr=False)
class Histories:
    """The codes and visits of some patients, end to end in flat arrays."""

    patients: Sequence[str]
    where: Places
    """Each patient's first row, or record."""
    lengths: Array
    """How many codes each patient has."""
    names: Sequence[str]
    codes: Array
    """Places in `names`, patient after patient, oldest first."""
    visits: Array
    """Each code's visit, counted from 1."""
    stays: Array | None = None
    """Each patient's longest stay, in days."""
    labels: Array | None = None
    source: Source = field(kw_only=True)

    @property
    def starts(self) -> Array:
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    def passing_over(self, passed_over: list[str]) -> "Histories":
        """With more words on what was passed over."""
        return replace(self, source=self.source._replace(passed_over=self.source.passed_over + passed_over))

    def draws(self, purpose: str) -> Array:
        """A number in [0, 1) for each patient, the same in every run and for every file."""
        keys = (f"{purpose} {patient}".encode(errors="replace") for patient in self.patients)
        return np.array([(xxhash.xxh3_64_intdigest(key) >> 11) / 2**53 for key in keys])

    def take(self, chosen: Array, lengths: Array | None = None) -> "Histories":
        """The patients at these places. With `lengths`, only so many of each one's oldest codes."""
        lengths = self.lengths[chosen] if lengths is None else lengths
        shifts = self.starts[chosen] - (np.cumsum(lengths) - lengths)
        rows = np.repeat(shifts, lengths) + np.arange(lengths.sum())
        return replace(
            self,
            patients=[self.patients[index] for index in chosen],
            where=self.where.take(chosen),
            lengths=lengths,
            codes=self.codes[rows],
            visits=self.visits[rows],
            stays=None if self.stays is None else self.stays[chosen],
            labels=None if self.labels is None else self.labels[chosen],
        )
