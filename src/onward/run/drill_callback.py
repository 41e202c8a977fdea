"""The drill's agent inside the drilled process: it traces the state at each boundary, and does the killing.

A kill from outside could miss a quick run altogether. From here it lands in the step that was chosen.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_leaves

from onward.checkpoint.hyperparameters import Hyperparameters
from onward.checkpoint.manifest import STATE
from onward.checkpoint.tracked import Tracked
from onward.data.plan import Position
from onward.distributed.group import Group
from onward.metrics.jsonl import to_line
from onward.run.kill_plan import ORDER, TRACE, KillPlan
from onward.run.variables import summary, users_variables

BATCH = "the batch"


class DrillCallback:
    def __init__(self, directory: Path, run: str, group: Group) -> None:
        self._group = group
        self._directory = directory
        self._run = run
        order = KillPlan.read(directory)
        self._order = order if order.run == run else KillPlan()
        self._boundaries = 0
        self._batch: dict[str, str | None] = {}
        self._killer: threading.Timer | None = None
        self._left_at = time.monotonic()
        self._step_seconds = self._save_seconds = 0.0
        self.watched: list[Any] = []
        """Objects of the user's that the stack may not show: the task, the data set."""

    def note_batch(self, batch: Any) -> None:
        leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
        self._batch = {BATCH: summary([summary(leaf) for leaf in leaves])}

    def trace(self, position: Position, tracked: Tracked, kept: Mapping[str, int], ended: bool) -> None:
        self.await_kill()
        self._step_seconds = time.monotonic() - self._left_at
        if not self._group.is_rank_zero:
            return
        step, parts = position.step, self._batch | dict(_parts(tracked))
        parts |= {f"kept as {name}": f"step {at}" for name, at in kept.items()}
        row = {"run": self._run, "step": step, "epoch": position.epoch, "ended": ended, "parts": parts}
        look_at = self._order.look_at
        if self._boundaries < 2 or ended or (look_at is not None and look_at <= step <= look_at + 1):
            row["variables"] = users_variables([*tracked.objects.values(), tracked.state], self.watched)
        self._boundaries += 1
        self._batch = {}
        self._write(row)

    def obey(self, step: int, save: Callable[[], None], wait: Callable[[], None]) -> None:
        """Call last at a boundary. The user's own interval might never save in so short a run."""
        order = self._order
        if step == order.save_at:
            began = time.monotonic()
            save()
            wait()
            self._save_seconds = time.monotonic() - began
        if step == order.kill_at:
            seconds = self._step_seconds
            if order.during_save:
                save()
                seconds = self._save_seconds
            if self._group.rank == step % self._group.size:
                self._write({"run": self._run, "step": step, "killed": True})
                (self._directory / ORDER).unlink()  # or a command that restarts by itself would die for ever
                self._killer = threading.Timer(order.fraction * seconds, os.killpg, (0, signal.SIGKILL))
                self._killer.start()
        self._left_at = time.monotonic()

    def await_kill(self) -> None:
        if self._killer:
            self._killer.join()

    def _write(self, row: dict[str, Any]) -> None:
        with open(self._directory / TRACE, "ab") as file:
            file.write(to_line(row))


def _parts(tracked: Tracked) -> Iterator[tuple[str, str | None]]:
    """Causes come before their effects: a rate or a counter before the weights that it moves."""
    for key, value in Hyperparameters(tracked.optimizers).built.items():
        yield key, repr(value)
    for key, value in tracked.state.items():
        yield f"{STATE}[{key!r}]", summary(value)
    for name in tracked.parts:
        if name != STATE:
            yield name, f"#{tracked.digest(name)}"
