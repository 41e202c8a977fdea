"""Finds the newest whole checkpoint, restores it, and holds the run to its identity. Writes nothing."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from onward.checkpoint.codec.optimizers import OptimizerState
from onward.checkpoint.hyperparameters import Hyperparameters
from onward.checkpoint.identity import Changes, as_stored, changes_between, refusal, unseeded_hint
from onward.checkpoint.manifest import FOUND, Manifest, checksum
from onward.checkpoint.reading import Checkpoint, saved_steps
from onward.checkpoint.shared_reading import SharedCheckpoint
from onward.checkpoint.tracked import GRADIENTS, Place, Tracked
from onward.distributed.group import Group
from onward.errors import DamageError, OnwardError
from onward.metrics.jsonl import EVENTS, read_rows
from onward.storage.folder import Folder

_TRACKS_LATER = "tracks objects after Run"


class Restorer:
    """Restores a loop's newest whole checkpoint, and refuses changes that were not accepted.

    It restores the first loop's as it is built. All processes call it together, and an error that one of
    them meets in a restore is raised on all.
    """

    def __init__(
        self,
        group: Group,
        folder: Folder,
        tracked: Tracked,
        identity: Mapping[str, Any],
        accept_changes: bool,
        leave_out_frozen: bool,
    ) -> None:
        self._group = group
        self.processes = group.size
        self._folder = folder
        self._tracked = tracked
        self.accepts_changes = accept_changes
        self._leaves_out_frozen = leave_out_frozen
        self.newest: Manifest | None = None
        """The whole run's, as this start has found it."""
        self.damaged: dict[int, str] = {}
        self._verified: set[int] = set()
        self._begin_loop(identity)
        self._restore_newest()

    def _begin_loop(self, identity: Mapping[str, Any]) -> None:
        self._checkpoint: SharedCheckpoint | None = None
        self._restored: dict[str, str] = {}  # with the digest that each object had then
        self._put_off: list[str] = []
        self.hyperparameters = Hyperparameters(self._tracked.objects)
        self.identity: dict[str, Any] = as_stored(identity) | self._groupings()
        self._awaits_stream = True
        self.place: Place | None = None
        self.awaits_objects = False
        """Nothing is restored yet, since the script names or builds some objects after `Run(...)`."""
        self.changes: Changes = {}

    def restore_loop(self, number: int) -> None:
        """Go on to that loop of the run, counted from 0, and restore its last checkpoint if it has any."""
        self._begin_loop({key: self.identity[key] for key in ("seed", "threads")})
        self.identity |= {} if number else {_TRACKS_LATER: True}
        if self.newest is not None and number <= len(ends := self.newest.progress.loop_ends):
            checkpoint = self._open([*ends, self.newest.step][number])
            if len(checkpoint.manifest.progress.loop_ends) == number:  # or it has taken no step
                self._restore(checkpoint)

    @property
    def manifest(self) -> Manifest | None:
        """That of the present loop. None for one that has not saved."""
        return self._checkpoint.manifest if self._checkpoint else None

    @property
    def is_open_fork(self) -> bool:
        return bool(self.manifest and self.manifest.is_open_fork)

    def earlier(self, key: str, default: int) -> int:
        """For a setting that is fixed at the first start: the value that the run has had."""
        return int(self.identity.get(key) or (self.manifest and self.manifest.identity.get(key)) or default)

    def require(self, identity: Mapping[str, Any], compare: bool = True) -> None:
        """Add to the identity what is known only later, such as the data."""
        self.identity |= as_stored(identity)
        if self._checkpoint and compare:
            self._decide(self._checkpoint, changes_between(self._checkpoint.manifest.identity, self.identity))

    def follow(self, cursor: Place) -> None:
        """Track a stream's place from now on. The first of a resumed run goes to the checkpoint's."""
        stream, manifest = self._tracked.stream, self.manifest
        is_same_data = manifest and manifest.identity.get("data") == self.identity["data"]
        if is_same_data and self._awaits_stream:
            cursor.resume(stream.value)
        self._awaits_stream, self.place = False, cursor
        stream.current = cursor.state

    def epochs_data(self, parts: dict[str, Any], is_replayed: bool) -> dict[str, Any]:
        """Give the parts of an epoch's data, as they were when that epoch first began."""
        checkpoint, found = self._checkpoint, self._tracked.found
        if is_replayed and checkpoint and FOUND in checkpoint.manifest.objects:
            self._tracked.restore_found(checkpoint, partial(found.epochs_data.restore, parts))
        found.epochs_data.hold(parts)
        return parts

    def check_first_values(self) -> None:
        """Refuse a script that now starts found state with another value. Call as the loop begins."""
        checkpoint, found = self._checkpoint, self._tracked.found
        if checkpoint is None or FOUND not in checkpoint.manifest.objects:
            return
        manifest = checkpoint.manifest
        found.take_over(
            manifest.objects[FOUND].state, manifest.processes == self.processes, manifest.differs_by_process
        )
        edits = self._group.share("the restore", found.first_values.edited)
        self._decide(checkpoint, {name: pair for each in edits for name, pair in each.items()})

    def restore_again(self, is_top_of_epoch: bool = False) -> None:
        """Put found state back, and undo what has been done to the tracked objects since their restore."""
        checkpoint, tracked = self._checkpoint, self._tracked
        if checkpoint is None:
            return
        found, stored = tracked.found, checkpoint.manifest.objects.get(FOUND)
        with self._sharing(checkpoint, [*self._put_off, FOUND]):
            if self._put_off:
                names, self._put_off = self._put_off, []
                tracked.restore_found(checkpoint, found.restore_models)
                self._restore_objects(checkpoint, names)
            if stored:
                restore = found.restore_epoch_start if is_top_of_epoch else found.restore
                tracked.restore_found(checkpoint, restore)
        has_other_shapes = bool(stored and stored.state.get("reshapes") and is_top_of_epoch)
        restored = {} if has_other_shapes else self._restored
        changed = [name for name, was in restored.items() if tracked.digest(name) != was]
        with self._sharing(checkpoint, changed):
            tracked.restore(checkpoint, changed)
        if not has_other_shapes:
            self.hyperparameters.apply_edits()

    def _open(self, step: int) -> SharedCheckpoint:
        return SharedCheckpoint(self._group, self._folder, step)

    def _sharing(self, checkpoint: SharedCheckpoint, names: list[str]) -> AbstractContextManager[None]:
        return checkpoint.sharing(names, self._tracked.all_parameters())

    def _restore_newest(self) -> None:
        for step in reversed(self._group.on_rank_zero("the restore", partial(saved_steps, self._folder))):
            try:
                self._restore_run(step)
                return
            except DamageError as error:
                self._checkpoint = self.newest = None
                self.awaits_objects = False
                self.changes.clear()
                self.damaged[step] = str(error)
        self._group.on_rank_zero("the restore", self._require_new)

    def _require_new(self) -> None:
        if self.damaged or any(row.get("event") == "save" for row in read_rows(self._folder.local / EVENTS)):
            faults = "".join(f"  {fault}\n" for fault in self.damaged.values()) or "  all have been removed\n"
            raise OnwardError(
                f"{self._folder} has trained before, but none of its checkpoints is whole:\n\n{faults}\n"
                "Nothing was changed. Copy a checkpoint back from a backup, or start again in another folder."
            )

    def _require_mendable(self, checkpoint: Checkpoint) -> None:
        manifest = checkpoint.manifest
        if self.accepts_changes and manifest.is_poisoned():  # no change could mend it
            if manifest.last_finite_step is None:
                raise OnwardError(
                    f"{self._folder} has no healthy checkpoint to go back to: {manifest.fault}. Nothing was "
                    "changed. Train again in another folder."
                )
            raise DamageError(f"in {checkpoint}, {manifest.fault}")

    def _restore_run(self, step: int) -> None:
        checkpoint = self._open(step)
        manifest = checkpoint.manifest
        self.accepts_changes |= manifest.is_open_fork
        self._group.on_each("the restore", partial(self._require_mendable, checkpoint))
        ends = manifest.progress.loop_ends
        # Later loops cannot go back to an earlier checkpoint, so all that they need is read now.
        for needed in sorted({*ends, step} - self._verified) if ends else ():
            self._open(needed).verify()
            self._verified.add(needed)
        self.newest = manifest
        first = self._open(ends[0]) if ends else checkpoint
        if not first.manifest.identity.get(_TRACKS_LATER):
            return self._restore(first)
        if not ends:
            first.verify()
        self._checkpoint, self.awaits_objects = first, True
        self.identity = {key: value for key, value in self.identity.items() if key not in self._groupings()}

    def _restore(self, checkpoint: SharedCheckpoint) -> None:
        manifest, group = checkpoint.manifest, self._group
        if not group.is_rank_zero and manifest.processes == group.size:
            manifest.objects = {name: o.as_held_by(group.rank) for name, o in manifest.objects.items()}
        found = manifest.objects.get(FOUND)
        reshapes = bool(found and found.state.get("reshapes"))  # a model fits only once found state is back
        if self._leaves_out_frozen:  # an older checkpoint would need them as built, so none may be spoilt
            checkpoint.verify()
        names = group.on_each("the restore", partial(self._compare, checkpoint))
        self._restored = {}
        self._put_off = [n for n in names if reshapes and (n in self._tracked.objects or n == GRADIENTS)]
        if any(group.share("the restore", reshapes)):
            checkpoint.verify()
        checkpoint.verify_headers()
        if found:
            checkpoint.verify(FOUND)
        names = [name for name in names if name not in self._put_off]
        with self._sharing(checkpoint, names):
            if found:
                self._tracked.found.first_values.look_before_restore(manifest.found_pieces)
            self._restore_objects(checkpoint, names)
        self._checkpoint = checkpoint

    def _compare(self, checkpoint: Checkpoint) -> list[str]:
        """Hold the run to the checkpoint's identity, and return the objects that can take its state."""
        manifest = checkpoint.manifest
        was = {name: stored.kind for name, stored in manifest.objects.items() if name != FOUND}
        now = {name: self._tracked.kind(name) for name in self._tracked.parts}
        swapped = {
            name: (was.get(name), now.get(name)) for name in was | now if was.get(name) != now.get(name)
        }
        changes = changes_between(manifest.identity, self.identity)
        self._decide(checkpoint, changes | {f"tracked {name}": kinds for name, kinds in swapped.items()})

        for name, part in self._tracked.parts.items():
            if isinstance(part, OptimizerState):
                part.keeps_its_groups = f"{name} groups" in changes or f"{name} members" in changes
        return [name for name in now if name not in swapped]

    def _restore_objects(self, checkpoint: Checkpoint, names: list[str]) -> None:
        manifest, tracked = checkpoint.manifest, self._tracked
        tracked.restore(checkpoint, names)
        for name in names:  # a process cannot work out the digest of what it holds only in part
            stored = manifest.objects[name]
            is_part = tracked.capture(name).shards or any(tensor.pieces for tensor in stored.tensors.values())
            self._restored[name] = tracked.digest(name) if is_part else stored.digest
        if not self._put_off:
            edits = self.hyperparameters.edits_since(manifest.hyperparameters)
            # The trainer's settings share some keys with its optimizer, and are the ones to record.
            is_changed = bool(changes_between(manifest.identity, self.identity))
            self._decide(
                checkpoint, {k: v for k, v in edits.items() if not (is_changed and k in self.identity)}
            )
            self.hyperparameters.apply_edits()

    def _decide(self, checkpoint: Checkpoint, changes: Changes) -> None:
        if changes and not self.accepts_changes:
            hint = unseeded_hint(self._folder, checkpoint.manifest)
            raise refusal(self._folder, checkpoint.step, changes, hint)
        self.changes |= changes

    def _groupings(self) -> dict[str, Any]:
        """A restore would put parameters back into the groups that they had."""
        names, found = self._tracked.named_parameters(), dict[str, Any]()
        for owner, optimizer in self._tracked.optimizers.items():
            members = [sorted(names[p] for p in group["params"]) for group in optimizer.param_groups]
            found[f"{owner} groups"] = list(map(len, members))
            if len(members) > 1:
                found[f"{owner} members"] = checksum(ascii(members).encode())[:8]
        return found
