"""Saves in the background: training waits for a copy, and a thread writes it.

One save is under way at a time, so the copy's buffers can be reused. A failure surfaces at the next step.
Each process writes a part, and process 0 writes the manifest once all have.
"""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from onward.checkpoint import writing
from onward.checkpoint.cadence import SaveCost
from onward.checkpoint.division import Key, Written, complete, differences, outline, share_of, whole_checksums
from onward.checkpoint.health import Finding, find_nonfinite, judge
from onward.checkpoint.keeping import Keeper
from onward.checkpoint.layout import explained
from onward.checkpoint.manifest import FORMAT, FOUND, STATE, Manifest, state_digest
from onward.checkpoint.retention import carry_names, note_health, set_kept_weights_apart
from onward.checkpoint.staging import Snapshot, StateStager
from onward.checkpoint.tracked import EPOCH_START, GRADIENTS, STREAM
from onward.distributed.group import Group
from onward.distributed.sharded.memory import trim_heap
from onward.metrics.progress import say
from onward.storage.folder import Folder
from onward.storage.lock import Lock

T = TypeVar("T")


class Log(Protocol):
    """The little that a save needs of the run's log."""

    def sync(self) -> None: ...

    def event(self, event: str, step: int, **details: Any) -> None: ...


class _Stall(NamedTuple):
    """How long a save has held training up, and how much of that went to waiting for the one before."""

    seconds: float
    waited: float
    lasts_until_written: bool


class Writer:
    """Copies the state, and writes it on a thread. Only rank 0 has the `lock`."""

    def __init__(
        self,
        group: Group,
        folder: Folder,
        lock: Lock | None,
        log: Log,
        stager: StateStager,
        keep: int,
        last: Manifest | None,
        is_own_loop: bool,
    ) -> None:
        self._group = group
        self._folder = folder
        self._lock = lock
        self._log = log
        self._stager = stager
        self.keeper = Keeper(group, stager)
        # A loss scaler expects gradients to overflow, and the trainer's scores may be undefined.
        self._unjudged = {GRADIENTS, STREAM, EPOCH_START, *([] if is_own_loop else [STATE])}
        self._keep = keep
        self._done = threading.Event()
        self._done.set()
        self._failure: Exception | None = None
        self.last = last
        """The manifest of the newest checkpoint. Up to date after `wait`, in process 0."""
        self.longest_seconds = self.stalled_seconds = 0.0
        self.cost = SaveCost()
        self.is_local = folder.is_local
        self.fault = last.fault if last and last.is_poisoned() else None
        """Why training cannot go on from the newest save, if so. Also up to date only in process 0."""

    def save(
        self, step: int, describe: Callable[[], Manifest], names: list[str], replaces_best: bool
    ) -> None:
        """`describe` is called once the state is known to be storable, so a refusal writes nothing."""
        began = time.monotonic()
        self.wait()
        waited = time.monotonic() - began
        snapshot = self._group.on_each("a save", partial(self._stager.look, step))
        self.keeper.add_changed(snapshot, names)
        self._stager.copy(snapshot, self._divide(snapshot))
        manifest = describe()
        manifest.frozen_in = self._stager.frozen.holder
        stall = _Stall(time.monotonic() - began, waited, self._stager.lends_the_state)
        if stall.lasts_until_written:
            trim_heap()
        self._done.clear()
        arguments = manifest, snapshot, replaces_best, stall
        threading.Thread(target=self._write, args=arguments, name="onward-writer", daemon=True).start()
        if stall.lasts_until_written:
            self.wait()
        self.stalled_seconds += time.monotonic() - began

    def amend_newest(self, name: str | None, ended_for_good: bool) -> None:
        """For what is asked once the loop is over, when the tracked objects may have moved on."""
        self.wait()
        if not self._group.is_rank_zero:
            return
        last = self.last
        assert last is not None
        manifest = last.model_copy(deep=True, update={"format": FORMAT, "kept": {}, "kept_weights": []})
        manifest.progress.ended_for_good = ended_for_good
        snapshot = self.keeper.changed_since(last.objects, name) if name else Snapshot()
        with explained(self._folder, "write to"):
            self._require_lock()
            part = writing.write_part(
                self._folder, last.step, 0, snapshot, writing.begin(self._folder, last.step)
            )
            complete(manifest, snapshot.objects, [part])
            set_kept_weights_apart(manifest, snapshot)
            faults, _ = judge(find_nonfinite(snapshot, (), ()), last, is_start=False)
            is_unfit = any(fault.is_poison for fault in faults) if snapshot.kept else last.is_poisoned()
            manifest.kept = {name: last.step} if name else {}
            self._give_names(manifest, [name] if name and is_unfit else [], replaces_best=False)
            writing.commit(self._folder, manifest)
        self.last = manifest

    @property
    def is_busy(self) -> bool:
        return not self._done.is_set()

    def prepare(self) -> None:
        """Have the buffers of the next save made on a thread."""
        self._stager.prepare(self._group.rank, self._group.size)

    def wait(self) -> None:
        self._done.wait()
        self.check()

    def check(self) -> None:
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def close(self) -> None:
        self._stager.close()

    def _require_lock(self) -> None:
        assert self._lock is not None
        self._lock.check()

    def _divide(self, snapshot: Snapshot) -> set[Key] | None:
        """Choose the tensors that this process writes (None for all), and note which are its own."""
        group = self._group
        if group.size == 1:
            return None
        own = outline(snapshot.objects)
        of_rank_zero = group.on_rank_zero("a save", lambda: own)
        differing = group.share("a save", differences(own, of_rank_zero))
        snapshot.own = differing[group.rank]
        return share_of(group.rank, of_rank_zero, differing)

    def _write(self, manifest: Manifest, snapshot: Snapshot, replaces_best: bool, stall: _Stall) -> None:
        optimizers = self._stager.tracked.optimizers
        began, writers, step = time.monotonic(), self._group.writers or self._group, manifest.step

        def saving(work: Callable[[], T]) -> T:
            with explained(self._folder, f"save step {step} in"):
                return work()

        def begin() -> set[str]:
            self._require_lock()
            return writing.begin(self._folder, step)

        try:
            in_use = writers.on_rank_zero("a save", partial(saving, begin))
            write_part = partial(writing.write_part, self._folder, step, writers.rank, snapshot, in_use)
            part = writers.on_each("a save", partial(saving, write_part))
            for (owner, name), whole in whole_checksums(writers, snapshot.objects).items():
                part[owner].wholes[name] = whole
            reports = writers.collect((part, find_nonfinite(snapshot, self._unjudged, list(optimizers))))
            commit = partial(self._commit, manifest, snapshot, reports, replaces_best, stall, began)
            writers.on_rank_zero("a save", partial(saving, commit))
            self.longest_seconds = max(self.longest_seconds, time.monotonic() - began)
        except Exception as failure:
            self._failure = failure
            if writers.is_rank_zero:
                writing.abandon(self._folder, step)
        finally:
            snapshot.objects.clear()  # a failure's traceback must not pin a second copy of the state
            self._done.set()

    def _commit(
        self,
        manifest: Manifest,
        snapshot: Snapshot,
        reports: list[tuple[dict[str, Written], list[Finding]]],
        replaces_best: bool,
        stall: _Stall,
        began: float,
    ) -> None:
        complete(manifest, snapshot.objects, [part for part, _ in reports])
        set_kept_weights_apart(manifest, snapshot)
        findings, last = [each for _, found in reports for each in found], self.last
        refused = note_health(manifest, last, snapshot, findings, list(self._stager.tracked.optimizers))
        self._give_names(manifest, refused, replaces_best)
        self._report_health(manifest)
        if last and last.step == manifest.step and manifest.is_poisoned() and not last.is_poisoned():
            writing.commit(self._folder, last)  # it would take the place of the healthy save of this step
            return
        if len(reports) > 1:
            writing.require_files(self._folder, manifest)
            self._note_differences(manifest)
        # The log must be on disk first, or a power cut could leave a checkpoint that points past its end.
        self._log.sync()
        self._require_lock()
        writing.commit(self._folder, manifest)
        self.last = manifest
        size = sum(file.size for file in manifest.files.values())
        written = time.monotonic() - began
        stalled = stall.seconds + written * stall.lasts_until_written
        # The writer takes its share of the processors from training.
        cost = stalled - stall.waited + time.thread_time() / (os.cpu_count() or 1)
        self.cost = SaveCost(cost, written, size // len(reports))
        seconds = {"stall": stalled, "write": written, "cost": cost}
        timings = {f"{name}_seconds": round(value, 4) for name, value in seconds.items()}
        self._log.event("save", manifest.step, bytes=size, writers=len(reports), **timings)
        writing.clear_old(self._folder, manifest, self._keep)

    def _give_names(self, manifest: Manifest, refused: list[str], replaces_best: bool) -> None:
        carry_names(manifest, self.last, refused, replaces_best)
        if refused:
            say(f"Step {manifest.step} is not kept as {', '.join(refused)}, since it is not finite.")

    def _report_health(self, manifest: Manifest) -> None:
        self.fault, last = manifest.fault if manifest.is_poisoned() else None, self.last
        if manifest.fault and not (last and last.fault and last.is_poisoned() == manifest.is_poisoned()):
            healthy = manifest.last_finite_step
            stay = "" if healthy is None else f" Checkpoints up to {healthy} stay."
            back = " A resume with --accept-changes (accept_changes=True) goes back to them."
            cure = stay + back if stay and self.fault else stay
            say(f"Step {manifest.step} is unhealthy: {manifest.fault}.{cure}")

    def _note_differences(self, manifest: Manifest) -> None:
        differing = [name for name, stored in manifest.objects.items() if stored.own and name != FOUND]
        if (names := _differing_found(manifest)) and not (self.last and _differing_found(self.last)):
            say(
                f"`{'`, `'.join(names[:5])}` differ{'s' * (len(names) == 1)} between the processes. "
                "Each gets its own back. On another number of processes all get process 0's, which is exact "
                "only if nothing that is learnt or logged depends on it."
            )
        if differing and not manifest.needs_same_processes:
            manifest.needs_same_processes = True
            if not (self.last and self.last.needs_same_processes):
                say(
                    f"`{differing[0]}` differs between the processes at step {manifest.step}. Each will get "
                    "its own back, so the run is exact only on this number of them. After the slices, use "
                    "no value from inside one."
                )


def _differing_found(manifest: Manifest) -> list[str]:
    """Name the found state that is not the same in all processes."""
    if (stored := manifest.objects.get(FOUND)) is None or not stored.own:
        return []
    views = [(stored.state, stored.tensors), *map(stored.with_own, stored.own.values())]
    digests = [
        {
            (piece["name"], piece["label"], state_digest(piece.get("value"), tensors))
            for piece in state["pieces"]
        }
        for state, tensors in views
    ]
    return sorted({name for name, *_ in set.union(*digests) - set.intersection(*digests)})
