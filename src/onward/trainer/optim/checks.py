"""Computes a suspicious step again before it is applied, and so tells bad hardware from bad data.

A step is a pure function. If it gives the same bytes twice, its data or the model are the cause.
"""

import math
import pickle
import random
import socket
import statistics
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from onward.distributed.marks import Marks, digest_of
from onward.distributed.slices import Step
from onward.metrics.progress import say
from onward.run.context import RunContext
from onward.run.verification import is_deterministic
from onward.trainer.objective import Objective
from onward.trainer.optim.nonfinite import listed
from onward.trainer.optim.undoing import Undoing

SPOT_CHECK_EVERY = 500  # steps
_TIME_SHARE = 0.005
_RECENT, _FEWEST = 128, 16
_DEVIATIONS, _LEAST_FACTOR = 6, 3
_MOST_TRIES = 3


class RecentRange:
    """Tells a number far above the recent ones. It is not stored, since no result depends on it."""

    def __init__(self) -> None:
        self._logarithms: deque[float] = deque(maxlen=_RECENT)
        self._limit, self._count = math.inf, 0

    def is_exceeded_by(self, value: float) -> bool:
        is_exceeded, self._count = not abs(value) <= self._limit or math.isinf(value), self._count + 1
        if 0 < abs(value) < math.inf:
            self._logarithms.append(math.log(abs(value)))
        if (is_exceeded or not self._count % _FEWEST) and len(self._logarithms) >= _FEWEST:
            # By the median, so that one spike does not hide the next.
            middle = statistics.median(self._logarithms)
            deviation = 1.5 * statistics.median(abs(each - middle) for each in self._logarithms)
            self._limit = math.exp(min(700, middle + max(_DEVIATIONS * deviation, math.log(_LEAST_FACTOR))))
        return is_exceeded


class _Result(NamedTuple):
    """One computation of a step, by process."""

    totals: list[str]
    parts: list[tuple[str, str | None]]
    draws: list[str]
    """Where the generators stood at its end. If that differs, other code has run, as to fill a cache."""


class Checks:
    """Checks each step that is out of range, and a few others. All processes must call it alike."""

    def __init__(self, objective: Objective, undoing: Undoing) -> None:
        self._objective = objective
        self._undoing = undoing
        self._losses, self._norms = RecentRange(), RecentRange()
        self._began, self._seconds = time.monotonic(), 0.0
        self._is_repeatable = True

    def is_spot_check(self, context: RunContext) -> bool:
        if (context.state.position.step + 1) % SPOT_CHECK_EVERY or not self._is_repeatable:
            return False
        return context.group.broadcast(self._seconds <= _TIME_SHARE * (time.monotonic() - self._began), 0)

    def suspicion(self, loss: float, norm: float, may_overflow: bool) -> str | None:
        is_odd_loss = self._losses.is_exceeded_by(loss)
        is_odd_norm = self._norms.is_exceeded_by(norm) and (math.isfinite(norm) or not may_overflow)
        return (
            f"a loss of {loss:.4g}"
            if is_odd_loss
            else f"a gradient norm of {norm:.4g}"
            if is_odd_norm
            else None
        )

    def check(
        self,
        context: RunContext,
        step: Step,
        suspicion: str | None,
        compute: Callable[[], None],
        backward: Callable[[Any, float], object],
    ) -> None:
        """Leave the step as two computations agree on it. `compute` makes one, and `backward` one slice's."""
        began, undoing, group = time.monotonic(), self._undoing, context.group
        has_no_kernel = any("deterministic kernel" in reason for reason in context.log.inexact)
        is_sound = is_deterministic(context) and not (has_no_kernel or context.log.unlike_machines)
        is_possible = self._is_repeatable and is_sound and undoing.batches(step) is not None
        if all(group.share("a check", is_possible and undoing.is_possible(context))):
            results = [self._result(context, step)]
            undoing.undo(context)
            by_neighbours = self._by_neighbours(context, step, backward)
            for _ in range(_MOST_TRIES):
                step.again(undoing.batches(step) or step.batches)
                undoing.undo(context)
                compute()
                results.append(latest := self._result(context, step))
                is_repeated = latest.totals in [each.totals for each in results[:-1]]
                if is_confirmed := is_repeated or latest.parts == by_neighbours:
                    break
            self._report(context, step, suspicion, results, by_neighbours, is_confirmed)
        self._seconds += (time.monotonic() - began) * (suspicion is None)

    def _result(self, context: RunContext, step: Step) -> _Result:
        gradients = [each.grad for each in context.tracked.all_parameters() if each.grad is not None]
        total = digest_of(gradients) + repr(sorted(step.notes.items()))
        shared = context.group.share("a check", (total, step.marks.summary(), _draws(self._objective.device)))
        return _Result(*map(list, zip(*shared, strict=True)))

    def _by_neighbours(
        self, context: RunContext, step: Step, backward: Callable[[Any, float], object]
    ) -> list[tuple[str, str | None]] | None:
        """Have each process compute the slices of the one before, and give what each should have found."""
        group, packed = context.group, None
        if group.size == 1 or self._objective.is_sharded:
            return None
        with suppress(Exception):  # an object's own __reduce__ may raise anything
            packed = cloudpickle.dumps(self._undoing.batches(step))
        # The loss may wait for the other processes, which then need as many slices each.
        if len(set(group.share("a check", packed and len(step.batches)))) > 1 or packed is None:
            return None
        marks: Marks = step.marks_of_others(pickle.loads(group.pass_on(packed)), backward)
        first, *others = group.share("a check", marks.summary())
        return [*others, first]

    def _report(
        self,
        context: RunContext,
        step: Step,
        suspicion: str | None,
        results: list[_Result],
        by_neighbours: list[tuple[str, str | None]] | None,
        is_confirmed: bool,
    ) -> None:
        number, right = context.state.position.step + 1, results[-1]
        places = context.group.share("a check", self._place(context.group.rank))
        wrong = [each for each in results if each.totals != right.totals]
        disputed = [rank for rank, parts in enumerate(by_neighbours or ()) if parts != right.parts[rank]]
        if not is_confirmed or any(each.draws != right.draws for each in wrong):
            self._is_repeatable = False
            causes = "a cache, a clock, a generator with no seed, or failing hardware"
            context.log.note_inexact(number, f"step {number} comes out otherwise each time, through {causes}")
        elif wrong or disputed:
            ranks = sorted({rank for each in wrong for rank in _differing(each, right)})
            pairs = [f"{places[rank]} or {places[(rank + 1) % len(places)]}" for rank in disputed[:1]]
            who = " and ".join(places[rank] for rank in ranks) or (places[0] if len(places) == 1 else "")
            reason = f"{who or ''.join(pairs) or 'one of the processes'} computed step {number} wrongly"
            say(f"Suspect hardware: {reason}. The result that two computations agree on is used.")
            context.log.event("suspect", number, reason=reason, processes=ranks or disputed)
        elif suspicion:
            examples = step.all_examples()
            say(
                f"Step {number} has {suspicion}, and the same when computed again, so the cause is the data "
                f"or the model. Its examples, counted from 0: {listed(examples)}."
            )
            context.log.event("spike", number, reason=suspicion, examples=examples[:1024])

    def _place(self, rank: int) -> str:
        device = self._objective.device
        name = f"{device}, {torch.cuda.get_device_name(device)}" if device.type == "cuda" else str(device)
        return f"process {rank} (host {socket.gethostname()}, {name})"


def _differing(a: _Result, b: _Result) -> list[int]:
    """Give the processes whose own part differs. Where none does, those whose total differs from the most."""
    pairs = enumerate(zip(a.parts, b.parts, strict=True))
    ranks = [rank for rank, (x, y) in pairs if x[0] != y[0] or (x[1] and y[1] and x[1] != y[1])]
    apart = [rank for rank, (x, y) in enumerate(zip(a.totals, b.totals, strict=True)) if x != y]
    return ranks or (apart if len(apart) < len(a.totals) else [])


def _draws(device: torch.device) -> str:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return f"{digest_of(states)} {hash(random.getstate()[1])} {np.random.get_state()[2]}"  # type: ignore[index]
