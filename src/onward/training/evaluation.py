"""Scores a model on a whole split. Each example counts once, and the noise is the same every time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onward import seeds
from onward.data.loading import Loader, Request
from onward.data.plan import Batching, Plan, Position
from onward.record.metrics import loggable
from onward.training.objective import Objective, with_total
from onward.training.settings import Settings
from onward.training.task import Loss


class Evaluation:
    def __init__(self, objective: Objective, dataset: Any, settings: Settings) -> None:
        self._objective = objective
        self._loader = Loader(dataset, objective.collate, settings.seed, settings.workers)
        self._seed = settings.seed
        lengths = objective.task.lengths(dataset)
        self._order = np.arange(len(dataset)) if lengths is None else np.argsort(lengths, kind="stable")
        self._batches = self._cut(None if lengths is None else np.asarray(lengths)[self._order], settings)

    def scores(self, should_stop: Callable[[], bool] = lambda: False) -> dict[str, Any] | None:
        """None if it was told to stop before the end."""
        tally = _Tally()
        requests = (Request("load to validate", n, seeds.now(), {0: b}) for n, b in enumerate(self._batches))
        with _evaluating(self._objective.model), closing(self._loader.load(requests)) as loaded:
            for number, (examples, slices) in enumerate(zip(self._batches, loaded, strict=True)):
                if should_stop():
                    return None
                counts = self._objective.counts(slices.values())
                seeds.seed_globals(self._seed, "validate", number)
                tally.add(self._objective.compute(slices[0]), counts, len(examples))
            seeds.seed_globals(self._seed, "metrics")
            metrics = self._objective.task.metrics(tally.outputs(self._order))
        return tally.means() | {name: loggable(name, value) for name, value in metrics.items()}

    def _cut(self, lengths: Any, settings: Settings) -> list[list[int]]:
        """Batches the size of one slice, which is known to fit in memory."""
        slices = settings.slices or 1
        batch_size = settings.batch_size and -(-settings.batch_size // slices)
        max_tokens = settings.max_tokens and max(settings.max_tokens // slices, int(lengths.max()))
        plan = Plan(self._order, Batching(batch_size, max_tokens, shuffle=False, lengths=lengths), self._seed)
        return [self._order[planned.examples].tolist() for planned in plan.steps(Position(), 1)]


class _Tally:
    def __init__(self) -> None:
        self._terms: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._logged: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._outputs: dict[str, list[Any]] = defaultdict(list)

    def add(self, loss: Tensor | Loss, counts: Counter[str], examples: int) -> None:
        if isinstance(loss, Tensor):
            loss, counts = Loss({"loss": loss.cpu().double() * examples}), Counter()
        for name, term in loss.terms.items():
            self._terms[name][0] += term.item()
            self._terms[name][1] += counts.get(name, examples)
        for name, value in loss.log.items():
            value = loggable(name, value)
            if isinstance(value, Tensor | int | float):  # text and lists have no mean
                self._logged[name][0] += float(value) * examples
                self._logged[name][1] += examples
        for name, output in loss.outputs.items():
            self._outputs[name].append(output.cpu() if isinstance(output, Tensor) else output)

    def means(self) -> dict[str, Any]:
        terms = {name: total / max(1, count) for name, (total, count) in self._terms.items()}
        return with_total(terms) | {name: total / count for name, (total, count) in self._logged.items()}

    def outputs(self, order: Any) -> dict[str, Any]:
        """Joined, and back in the data's order."""
        places = np.argsort(order).tolist()
        joined: dict[str, Any] = {}
        for name, parts in self._outputs.items():
            is_tensor = all(isinstance(p, Tensor) and p.shape[1:] == parts[0].shape[1:] for p in parts)
            rows: Any = torch.cat(parts) if is_tensor else [row for part in parts for row in part]
            if len(rows) == len(places):
                rows = rows[places] if is_tensor else [rows[place] for place in places]
            joined[name] = rows
        return joined


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
