"""Notices an edited learning rate, or any other argument of an optimizer or scheduler.

A restore overwrites them all with the checkpoint's. So each is known three ways: as it was built at
the start, as it is built now, and as the run has left it. A difference between the first two is the
user's edit.
"""

import copy
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward.checkpoint.identity import Changes
from onward.redaction import redacted

Slot = tuple[str, dict[str, Any], str]

_PROGRESS = {"last_epoch", "_step_count", "_last_lr", "best", "num_bad_epochs", "cooldown_counter", "T_cur"}
# In a notebook the same optimizer comes back with its rate decayed, which is no edit.
_first_seen: weakref.WeakKeyDictionary[Optimizer, dict[str, Any]] = weakref.WeakKeyDictionary()


class Hyperparameters:
    """Reads the arguments of optimizers and schedulers, and puts accepted edits in force."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects = {name: _scheduler_in(value) for name, value in objects.items()}
        self._schedulers = [value for value in objects.values() if isinstance(value, LRScheduler)]
        self._ticks = self._read_ticks()
        self._now, self.built = self._read()
        self._edited: dict[str, Any] = {}
        optimizers = [value for value in objects.values() if isinstance(value, Optimizer)]
        self._are_used = any(_first_seen.setdefault(each, self.built) != self.built for each in optimizers)

    def edits_since(self, was: Mapping[str, Any]) -> Changes:
        """Call once, just after the restore. `apply_edits` then puts the edits in force."""
        edited, left = self._read()
        has_run_on = self._are_used and self._ticks != self._read_ticks()
        edits = {}
        for key, now in self.built.items():
            if key not in was or key not in left or now in (was[key], left[key]):
                continue
            stem, _, name = key.rpartition(".")
            if has_run_on and _is_scheduled(name, cycles_momentum=f"{stem}.max_momentum" in was):
                continue
            is_base_rate = name == "lr" and f"{stem}.initial_lr" not in was and not self._are_used
            if left[key] == was[key] or is_base_rate:
                edits[key] = (was[key], now)
                edited[key] = self._now[key]
                if name in ("lr", "initial_lr") and _are_rates(was[key], now, left.get(f"{stem}.lr")):
                    # What the schedule has made of the old rate, it now makes of the new one.
                    edited[f"{stem}.lr"] = now * (left[f"{stem}.lr"] / was[key])
        if self._are_used:
            self.built = self.built | dict(was) | {key: now for key, (_, now) in edits.items()}
        if edits:
            self._edited = edited
            self._write(self._now)  # or a second try after a refusal would find no edit
        return edits

    def apply_edits(self) -> None:
        if self._edited:
            self._write(self._edited)
            for scheduler in self._schedulers:
                scheduler._last_lr = [
                    copy.deepcopy(group["lr"]) for group in scheduler.optimizer.param_groups
                ]

    def _read_ticks(self) -> list[int | None]:
        return [getattr(each, "last_epoch", None) for each in _with_children(self._schedulers)]

    def _read(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Copies of the values, and the same as JSON."""
        values, as_json = {}, {}
        for key, holder, name in self._slots():
            with suppress(TypeError):
                as_json[key] = _as_json(holder[name])
                if isinstance(as_json[key], str | dict):
                    as_json[key] = redacted(as_json[key], name)
                values[key] = copy.deepcopy(holder[name])
        return values, as_json

    def _write(self, values: Mapping[str, Any]) -> None:
        for key, holder, name in self._slots():
            if key in values and isinstance(holder[name], Tensor):
                holder[name].fill_(float(values[key]))
            elif key in values:
                holder[name] = copy.deepcopy(values[key])

    def _slots(self) -> Iterator[Slot]:
        for owner, value in self._objects.items():
            if isinstance(value, Optimizer):
                for number, group in enumerate(value.param_groups):
                    yield from _slots_of(f"{owner}[{number}]" if number else owner, group, {"params"})
            elif isinstance(value, LRScheduler):
                yield from _scheduler_slots(owner, value)
            elif any(isinstance(held, Optimizer) for held in getattr(value, "__dict__", {}).values()):
                yield from _slots_of(owner, vars(value), _PROGRESS)  # a scheduler of the user's own make


def _scheduler_in(value: Any) -> Any:
    """Accelerate wraps schedulers in a class that is not one."""
    return value.scheduler if type(value).__name__ == "AcceleratedScheduler" else value


def _with_children(schedulers: Iterable[LRScheduler]) -> Iterator[LRScheduler]:
    for scheduler in schedulers:
        yield scheduler
        yield from _with_children(getattr(scheduler, "_schedulers", ()))


def _scheduler_slots(stem: str, scheduler: LRScheduler) -> Iterator[Slot]:
    yield from _slots_of(stem, vars(scheduler), _PROGRESS)
    for number, child in enumerate(getattr(scheduler, "_schedulers", ())):
        yield from _scheduler_slots(f"{stem}[{number}]", child)
    # The attributes of a callable object are part of the scheduler's state.
    for number, function in enumerate(getattr(scheduler, "lr_lambdas", ())):
        yield from _slots_of(f"{stem}.lr_lambdas[{number}]", getattr(function, "__dict__", {}), set())


def _slots_of(stem: str, holder: dict[str, Any], left_out: set[str]) -> Iterator[Slot]:
    return ((f"{stem}.{name}", holder, name) for name in holder if name not in left_out)


def _is_scheduled(name: str, cycles_momentum: bool) -> bool:
    return name in ("lr", "T_i") or (cycles_momentum and name in ("momentum", "betas"))


def _are_rates(was: Any, *others: Any) -> bool:
    """Some optimizers take None for a rate."""
    return bool(was) and all(isinstance(value, int | float) for value in (was, *others))


def _as_json(value: Any) -> Any:
    """Raises TypeError for what is no setting, such as a function."""
    if isinstance(value, np.generic) or (isinstance(value, Tensor) and value.is_leaf and value.numel() == 1):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, dict):
        return {str(_as_json(key)): _as_json(item) for key, item in value.items()}
    raise TypeError(type(value).__name__)
