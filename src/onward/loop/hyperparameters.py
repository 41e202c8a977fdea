"""Notices an edited learning rate, or any other argument of an optimizer or scheduler.

A restore overwrites them all with the checkpoint's. So each is known three ways: as it was built at
the start, as it is built now, and as the run has left it. A difference between the first two is the
user's edit.
"""

import json
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward.loop.identity import Changes

_PROGRESS = {"last_epoch", "_step_count", "_last_lr", "best", "num_bad_epochs", "cooldown_counter", "T_cur"}
# In a notebook the same optimizer comes back with its rate decayed, which is no edit.
_tracked_before: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class Hyperparameters:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._now = self._read()
        self._overrides: dict[str, Any] = {}
        self.built = _as_json(self._now)
        optimizers = [value for value in objects.values() if isinstance(value, Optimizer)]
        self._are_reused = any(optimizer in _tracked_before for optimizer in optimizers)
        _tracked_before.update(optimizers)

    def edits_since(self, was: Mapping[str, Any]) -> Changes:
        """Call once, just after the restore. `apply_edits` then puts the edits in force."""
        left = self._read()
        left_json, edits = _as_json(left), {}
        for key, now in self.built.items():
            if key not in was or key not in left or now in (was[key], left_json[key]):
                continue
            stem, _, name = key.rpartition(".")
            is_base_rate = name == "lr" and f"{stem}.initial_lr" not in was and not self._are_reused
            if left_json[key] == was[key] or is_base_rate:
                edits[key] = (was[key], now)
                self._overrides[key] = self._now[key]
                if name in ("lr", "initial_lr") and was[key]:
                    # What the schedule has made of the old rate, it now makes of the new one.
                    self._overrides[f"{stem}.lr"] = now * (left_json[f"{stem}.lr"] / was[key])
        self.built = self.built | dict(was) | {key: now for key, (_, now) in edits.items()}
        return edits

    def apply_edits(self) -> None:
        if not self._overrides:
            return
        for key, holder, name in self._slots():
            if key in self._overrides and isinstance(holder[name], Tensor):
                holder[name].fill_(self._overrides[key])
            elif key in self._overrides:
                holder[name] = self._overrides[key]
        for value in self._objects.values():
            if isinstance(value, LRScheduler):
                value._last_lr = [group["lr"] for group in value.optimizer.param_groups]

    def _read(self) -> dict[str, Any]:
        values = {key: holder[name] for key, holder, name in self._slots()}
        values |= {key: v.item() for key, v in values.items() if isinstance(v, Tensor) and v.numel() == 1}
        return {key: value for key, value in values.items() if _is_plain(value)}

    def _slots(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        for owner, value in self._objects.items():
            if isinstance(value, Optimizer):
                for number, group in enumerate(value.param_groups):
                    stem = f"{owner}[{number}]" if number else owner
                    yield from ((f"{stem}.{name}", group, name) for name in group if name != "params")
            elif isinstance(value, LRScheduler):
                yield from _scheduler_slots(owner, value)


def _scheduler_slots(stem: str, scheduler: LRScheduler) -> Iterator[tuple[str, dict[str, Any], str]]:
    yield from (
        (f"{stem}.{name}", vars(scheduler), name) for name in vars(scheduler) if name not in _PROGRESS
    )
    for number, child in enumerate(getattr(scheduler, "_schedulers", ())):
        yield from _scheduler_slots(f"{stem}[{number}]", child)


def _is_plain(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    return {key: json.loads(json.dumps(value)) for key, value in values.items()}
