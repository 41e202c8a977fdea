"""The drill's agent inside the drilled process: it traces the state at each boundary, and does the killing.

A kill from outside could miss a quick run altogether. From here it lands in the step that was chosen.
"""

import os
import signal
import threading
import time
from collections import ChainMap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from onward.checkpoint.codec.values import Encoder
from onward.checkpoint.discovery.found import digest_of
from onward.checkpoint.division import whole_checksums
from onward.checkpoint.hyperparameters import Hyperparameters
from onward.checkpoint.manifest import STATE, state_digest
from onward.checkpoint.tensor_files import describe
from onward.checkpoint.tracked import Tracked
from onward.checkpoint.witness import describe_batch
from onward.distributed.group import Group
from onward.distributed.slices import Sliced
from onward.errors import OnwardError
from onward.metrics.jsonl import to_line
from onward.run.boundary import save
from onward.run.callback import LoopCallback
from onward.run.context import RunContext
from onward.run.kill_plan import ORDER, TRACE, KillPlan
from onward.run.state import Phase

BATCH = "the batch"


class DrillCallback(LoopCallback):
    """Traces the state at each boundary, and saves and kills as the drill's plan says."""

    def __init__(self, directory: Path, run: str) -> None:
        self._directory = directory
        self._run = run
        order = KillPlan.read(directory)
        self._order = order if order.run == run else KillPlan()
        self._batch: dict[str, str | None] = {}
        self._killer: threading.Timer | None = None
        self._left_at = time.monotonic()
        self._step_seconds = self._save_seconds = 0.0

    def on_open(self, context: RunContext) -> None:
        self._context = context

    def on_batch(self, context: RunContext, data: Sliced) -> None:
        self._batch = {BATCH: f"#{describe_batch(data.batches.get(0)).digest}"}

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        if is_last or not context.state.ended_for_good:
            self._trace(context, is_last)

    def on_close(self, run: object) -> None:
        if self._context.state.phase is Phase.RUNNING:  # left by `break`
            self._trace(self._context, ended=True)

    def _trace(self, context: RunContext, ended: bool) -> None:
        if self._killer:
            self._killer.join()
        position, tracked = context.state.position, context.tracked
        self._step_seconds = time.monotonic() - self._left_at
        of_sharded = _digests_of_sharded(tracked, context.group) if context.is_sharded else {}
        if not context.group.is_rank_zero:
            return
        step, parts = position.step, self._batch | dict(_parts(tracked)) | of_sharded
        kept = context.checkpointer.kept_if_saved(step)
        parts |= {f"kept as {name}": f"step {at}" for name, at in kept.items()}
        row = {"run": self._run, "step": step, "epoch": position.epoch, "ended": ended, "parts": parts}
        row["found"] = tracked.found.digests(is_light=False)
        row["lost"] = [f"{lost}. {lost.cure}".strip() for lost in tracked.found.lost.values()]
        self._batch = {}
        self._write(row)

    def after_boundary(self, context: RunContext) -> None:
        """Save when told to, since the user's own interval might never do so in so short a run."""
        order, step, group = self._order, context.state.position.step, context.group
        if step == order.save_at:
            began = time.monotonic()
            save(context)
            context.checkpointer.writer.wait()
            self._save_seconds = time.monotonic() - began
        if step == order.kill_at:
            seconds = self._step_seconds
            if order.during_save:
                save(context)
                seconds = self._save_seconds
            if group.rank == step % group.size:
                self._write({"run": self._run, "step": step, "killed": True})
                (self._directory / ORDER).unlink()  # or a command that restarts by itself would die for ever
                self._killer = threading.Timer(order.fraction * seconds, os.killpg, (0, signal.SIGKILL))
                self._killer.start()
        self._left_at = time.monotonic()

    def _write(self, row: dict[str, Any]) -> None:
        with open(self._directory / TRACE, "ab") as file:
            file.write(to_line(row))


def _parts(tracked: Tracked) -> Iterator[tuple[str, str | None]]:
    """Causes come before their effects: a rate or a counter before the weights that it moves."""
    for key, value in Hyperparameters(tracked.optimizers).built.items():
        yield key, repr(value)
    for key, value in tracked.state.items():
        encoder = Encoder(STATE)
        with suppress(OnwardError):  # which the next save reports
            state = encoder.encode(value)
            yield f"{STATE}[{key!r}]", digest_of(state, {n: describe(t) for n, t in encoder.tensors.items()})
    for name in tracked.parts:
        if name != STATE:
            yield name, f"#{tracked.digest(name)}"


def _digests_of_sharded(tracked: Tracked, group: Group) -> dict[str, str]:
    """Digest the whole of each object that has shards. All processes must call this, and rank 0 gets it."""
    objects = {name: captured for name in tracked.parts if (captured := tracked.capture(name)).shards}
    wholes = dict(ChainMap(*group.collect(whole_checksums(group, objects))))
    digests = {}
    for owner, captured in objects.items() if group.is_rank_zero else ():
        entries = {name: describe(tensor) for name, tensor in captured.tensors.items()}
        for name, shard in captured.shards.items():
            entries[name].shape, entries[name].checksum = shard.shape, wholes[owner, name]
        digests[owner] = f"#{state_digest(captured.state, entries)}"
    return digests
