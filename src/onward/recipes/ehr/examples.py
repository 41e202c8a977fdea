"""Histories as a data set: encoded, cut to their newest codes, masked and padded."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onward import generator, now
from onward.recipes.common.cache import fingerprint
from onward.recipes.ehr.blueprint import FIRST_CODE, MASK, MAX_VISIT, PAD, UNKNOWN, Blueprint
from onward.recipes.ehr.histories import Histories

Example = dict[str, Any]
Finish = Callable[[Histories, int, Tensor], Example]
"""From a patient's place and codes, the example's further entries."""


class Examples:
    """A data set with one example for each patient: their newest codes, as ids."""

    def __init__(
        self, histories: Histories, blueprint: Blueprint, max_length: int, finish: Finish, is_warm: bool
    ) -> None:
        known = {code: number for number, code in enumerate(blueprint.vocabulary) if number >= FIRST_CODE}
        self.ids = np.array([known.get(name, UNKNOWN) for name in histories.names])[histories.codes]
        self.lengths = np.minimum(histories.lengths, max_length)
        self.histories = histories
        self._ends = np.cumsum(histories.lengths)
        self._model = vars(blueprint) | {"is_warm": is_warm}
        self._finish = finish

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        newest = slice(self._ends[index] - self.lengths[index], self._ends[index])
        codes, visits = torch.tensor(self.ids[newest]), torch.tensor(self.histories.visits[newest])
        visits = (visits - (visits[-1] - MAX_VISIT).clamp(min=0)).clamp(min=1)
        return {"codes": codes, "visits": visits} | self._finish(self.histories, index, codes)

    def describe(self, index: int) -> str:
        """The place alone: no id, code or date may reach a terminal or a log."""
        return self.histories.where(index)

    @property
    def fingerprint(self) -> str:
        histories = self.histories
        arrays = {name: getattr(histories, name) for name in ("lengths", "visits", "stays", "labels")}
        arrays |= {"ids": self.ids, "patients": histories.draws("split")}
        # task.pretrained may move, but another one would give the same weights another meaning.
        arrays["model"] = np.frombuffer(json.dumps(self._model).encode(), np.uint8)
        return fingerprint({name: array for name, array in arrays.items() if array is not None})


def with_label(histories: Histories, index: int, _: Tensor) -> Example:
    assert histories.labels is not None
    return {"label": int(histories.labels[index])}


def with_patient(histories: Histories, index: int, _: Tensor) -> Example:
    return {"patient": histories.patients[index]}


@dataclass(frozen=True)
class Masking:
    """What pre-training adds to an example. A `redraw` of 0 keeps the first masks."""

    rate: float
    redraw: int
    long_stay: int | None
    vocabulary_size: int

    def __call__(self, histories: Histories, index: int, codes: Tensor) -> Example:
        period = now().epoch // self.redraw if self.redraw else 0
        keyed = generator("mask", histories.patients[index], period)
        example = masked(codes, self.rate, self.vocabulary_size, keyed) | {"period": period + 1}
        if histories.stays is not None and self.long_stay is not None:
            example["long_stay"] = int(histories.stays[index] > self.long_stay)
        return example


def masked(codes: Tensor, rate: float, vocabulary_size: int, generator: torch.Generator) -> Example:
    """Chooses `rate` of the known codes on average, and at least one. `targets` is PAD elsewhere."""
    known = (codes >= FIRST_CODE).nonzero()[:, 0]
    count = max(1, int(rate * len(known) + torch.rand((), generator=generator).item()))
    chosen = known[torch.randperm(len(known), generator=generator)[:count]]
    fate = torch.rand(len(chosen), generator=generator)
    others = torch.randint(FIRST_CODE, vocabulary_size, (len(chosen),), generator=generator)
    shown, targets = codes.clone(), torch.full_like(codes, PAD)
    shown[chosen] = torch.where(fate < 0.8, MASK, torch.where(fate < 0.9, others, codes[chosen]))
    targets[chosen] = codes[chosen]
    return {"codes": shown, "targets": targets}


def with_next_visit(example: Example) -> Example:
    """Add a hidden code in a visit after the last. It comes first, where BERT's pooler reads."""
    codes, visits = example["codes"], example["visits"]
    return example | {
        "codes": torch.cat([codes.new_tensor([MASK]), codes]),
        "visits": torch.cat([(visits[-1:] + 1).clamp(max=MAX_VISIT), visits]),
        "positions": torch.arange(len(codes) + 1).roll(1),
    }


def pad_batch(examples: Sequence[Example]) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for name, first in examples[0].items():
        values = [example[name] for example in examples]
        if isinstance(first, Tensor):
            batch[name] = pad_sequence(values, batch_first=True, padding_value=PAD)
        else:
            batch[name] = values if isinstance(first, str) else torch.tensor(values)
    if "targets" in batch:  # found here, so that a GPU need not be asked how many there are
        batch["places"] = (batch["targets"] != PAD).nonzero(as_tuple=True)
    return batch
