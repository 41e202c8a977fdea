"""Scores a model on a whole split. Each example counts once, and the noise is the same every time.

The batches are fixed by the settings. The ranks take them in turn, and rank 0 adds them up in order.
"""

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from onward import seeds
from onward.data.loading import Loader, Request, one_thread
from onward.data.mixtures import StreamMixture
from onward.data.own_generators import OwnGenerators, Spared
from onward.data.plan import Batching, Plan, Position
from onward.data.streams import Cursor, is_stream
from onward.distributed.group import Group
from onward.errors import OnwardError
from onward.metrics.metrics_log import loggable
from onward.trainer.config.settings import Settings
from onward.trainer.objective import Objective, with_total
from onward.trainer.task import Loss

Sums = dict[str, tuple[float, int]]
"""Each name's sum, and what it is a sum over."""


class Scored(NamedTuple):
    """One batch's losses, logged values and outputs, on the CPU."""

    terms: Sums
    logged: Sums
    outputs: dict[str, Any]


class _Batch(NamedTuple):
    """One rank's batch in a round.

    With no examples it is a dummy, since FSDP needs all ranks to take part.
    """

    number: int
    examples: int
    batch: Any


class Evaluation:
    """Cuts a split into fixed batches, and scores the model on them as often as it is asked."""

    def __init__(
        self,
        group: Group,
        objective: Objective,
        dataset: Any,
        settings: Settings,
        only: Any = None,
        spared: Spared = (),
    ) -> None:
        """Plan the batches, of all examples or of those whose numbers are in `only`."""
        self._group = group
        self._objective = objective
        self._dataset = dataset
        self._settings = settings
        self._spared = spared
        holders = [objective.collate] if is_stream(dataset) else [dataset, objective.collate]
        self._generators = OwnGenerators(holders, spared)
        # Batches the size of one slice, which is known to fit in memory.
        per_slice = settings.batch_size and -(-settings.batch_size // (settings.slices or 1))
        self._batch_size = settings.eval.batch_size or per_slice
        self._order = None
        if not is_stream(dataset):
            chosen = np.arange(len(dataset)) if only is None else np.sort(only)
            lengths = objective.task.lengths(dataset)
            by_length = None if lengths is None else np.asarray(lengths)[chosen]
            self._order = chosen if by_length is None else chosen[np.argsort(by_length, kind="stable")]
            self._batches = self._cut(self._order, None if by_length is None else np.sort(by_length))
        elif not self._batch_size:
            raise OnwardError("A stream to validate or test on needs a batch size. Set eval.batch_size.")
        elif isinstance(dataset, StreamMixture) and dataset.size is None:
            raise OnwardError("A mixture of streams never ends, so it cannot be scored. Give mix() a size.")
        else:  # a stream's state may carry over from one pass to the next
            self._start = copy.deepcopy(Cursor(dataset).state())

    def scores(self, should_stop: Callable[[], bool] = lambda: False) -> dict[str, Any] | None:
        """Return the mean losses and the task's metrics, or None if it was told to stop before the end."""
        objective = self._objective
        own: dict[int, Scored] = {}
        with self._own_batches() as own_batches:
            for number, examples, batch in own_batches:
                if should_stop():
                    return None
                if examples or objective.is_sharded:
                    counts = objective.counts(batch)
                    seeds.seed_globals(self._settings.seed, "validate", number)
                    loss = objective.compute(batch)
                    own |= {number: scored(loss, counts, examples)} if examples else {}
            everyone = {number: part for parts in self._group.collect(own) for number, part in parts.items()}
            in_order = [everyone[number] for number in sorted(everyone)]
            return self._group.on_rank_zero("the scores", lambda: self._summary(in_order))

    @contextmanager
    def _own_batches(self) -> Iterator[Iterator[_Batch]]:
        """Load this process's batch of each round, with the model in eval mode meanwhile."""
        batches = self._streamed() if self._order is None else self._indexed()
        with evaluating(self._objective.model), closing(batches):
            yield batches

    def _summary(self, batches: list[Scored]) -> dict[str, Any]:
        seeds.seed_globals(self._settings.seed, "metrics")
        metrics = self._objective.task.metrics(join_outputs(batches, self._order))
        return means(batches) | {name: loggable(name, value) for name, value in metrics.items()}

    def _indexed(self) -> Generator[_Batch, None, None]:
        last, (rank, size) = len(self._batches) - 1, (self._group.rank, self._group.size)
        numbers = [first + rank for first in range(0, last + 1, size)]
        requests = (self._request(n, self._batches[min(n, last)]) for n in numbers)
        loader = self._loader(self._dataset, self._settings.workers)
        with closing(loader.load(requests)) as loaded:
            for number, slices in zip(numbers, loaded, strict=True):
                yield _Batch(number, len(self._batches[number]) if number <= last else 0, slices[0])

    def _streamed(self) -> Generator[_Batch, None, None]:
        cursor, size = Cursor(self._dataset, (-1,), self._settings.seed), self._batch_size or 1
        cursor.seed_own_generators(self._spared)
        cursor.resume(self._start)
        for first in itertools.count(0, self._group.size):
            batches = []
            for number in range(first, first + self._group.size):
                with one_thread():
                    batches.append(cursor.read(0, number * size, size))
            if not batches[0]:
                return
            number, rows = first + self._group.rank, batches[self._group.rank] or batches[0]
            (slices,) = self._loader(rows, 0).load([self._request(number, list(range(len(rows))))])
            yield _Batch(number, len(batches[self._group.rank]), slices[0])

    def _loader(self, dataset: Any, workers: int) -> Loader:
        return Loader(
            dataset, self._objective.collate, self._settings.seed, workers, generators=self._generators
        )

    def _request(self, number: int, examples: list[int]) -> Request:
        return Request("load to validate", number, seeds.now(), {0: examples})

    def _cut(self, order: Any, lengths: Any) -> list[list[int]]:
        settings = self._settings
        max_tokens = (None if settings.eval.batch_size else settings.max_tokens) and max(
            (settings.max_tokens or 0) // (settings.slices or 1), int(lengths.max())
        )
        plan = Plan(
            order, Batching(self._batch_size, max_tokens, shuffle=False, lengths=lengths), settings.seed
        )
        return [order[planned.examples].tolist() for planned in plan.steps(Position(), 1)]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode without gradients, and restore each module's mode afterwards."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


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
    """Average the batches' losses and logged values.

    A term that counts nothing has no mean, and adds nothing. If none counts, the loss is NaN and not 0.
    """
    terms, logged = _totals(batch.terms for batch in batches), _totals(batch.logged for batch in batches)
    counted = [total / count for total, count in terms.values() if count]
    loss = sum(counted[1:], counted[0]) if counted else math.nan
    return (with_total(_means(terms)) if terms else {}) | {"loss": loss} | _means(logged)


def join_outputs(batches: list[Scored], order: Any) -> dict[str, Any]:
    """Concatenate the batches' outputs, back in the data's order if the batches followed `order`."""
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
