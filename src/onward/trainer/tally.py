"""Adds up the losses and outputs of a split's batches."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onward.metrics.metrics_log import loggable
from onward.trainer.objective import with_total
from onward.trainer.task import Loss

Sums = dict[str, tuple[float, int]]
"""Each name's sum, and what it is a sum over."""


class Scored(NamedTuple):
    """One batch, on the CPU."""

    terms: Sums
    logged: Sums
    outputs: dict[str, Any]


def scored(loss: Tensor | Loss, counts: Mapping[str, int], examples: int) -> Scored:
    if isinstance(loss, Tensor):
        return Scored({"loss": (loss.item() * examples, examples)}, {}, {})
    logged = {name: loggable(name, value) for name, value in loss.log.items()}
    return Scored(
        {name: (term.item(), counts.get(name, examples)) for name, term in loss.terms.items()},
        # Text and lists have no mean.
        {
            name: (float(v) * examples, examples)
            for name, v in logged.items()
            if isinstance(v, Tensor | int | float)
        },
        # Copies, because a view would keep its whole base alive.
        {name: v.to("cpu", copy=True) if isinstance(v, Tensor) else v for name, v in loss.outputs.items()},
    )


def means(batches: list[Scored]) -> dict[str, Any]:
    """A term that counts nothing has no mean, and adds nothing. If none counts, the loss is NaN and not 0."""
    terms, logged = _totals(batch.terms for batch in batches), _totals(batch.logged for batch in batches)
    counted = [total / count for total, count in terms.values() if count]
    loss = sum(counted[1:], counted[0]) if counted else math.nan
    return (with_total(_means(terms)) if terms else {}) | {"loss": loss} | _means(logged)


def join_outputs(batches: list[Scored], order: Any) -> dict[str, Any]:
    """Back in the data's order, if the batches followed `order`."""
    by_name = defaultdict(list)
    for batch in batches:
        for name, output in batch.outputs.items():
            by_name[name].append(output)
    places = [] if order is None else np.argsort(order).tolist()
    joined: dict[str, Any] = {}
    for name, parts in by_name.items():
        is_tensor = all(isinstance(p, Tensor) and p.shape[1:] == parts[0].shape[1:] for p in parts)
        rows: Any = torch.cat(parts) if is_tensor else [row for part in parts for row in part]
        if len(rows) == len(places):
            rows = rows[places] if is_tensor else [rows[place] for place in places]
        joined[name] = rows
    return joined


def _totals(batches: Iterable[Sums]) -> Sums:
    totals: Sums = {}
    for sums in batches:
        for name, (value, count) in sums.items():
            total, counted = totals.get(name, (0.0, 0))
            totals[name] = total + value, counted + count
    return totals


def _means(totals: Sums) -> dict[str, float]:
    return {name: total / count if count else math.nan for name, (total, count) in totals.items()}
