"""`run.keep` holds the weights as they are at the call, though the checkpoint is made at the next boundary.

They are copied at the call. Those that have changed by the boundary are stored beside the checkpoint's own.
"""

from dataclasses import dataclass
from functools import partial

from onward.checkpoint.division import contents
from onward.checkpoint.manifest import ObjectEntry
from onward.checkpoint.staging import Snapshot, StateStager
from onward.checkpoint.tensor_files import describe
from onward.checkpoint.tracked import Captured
from onward.distributed.group import Group
from onward.errors import OnwardError

Marks = dict[str, dict[str, str]]


@dataclass(eq=False)
class _Copy:
    """Weights as they were at a call of `run.keep`."""

    snapshot: Snapshot
    marks: Marks


class Keeper:
    """Holds the weights of each kept name until the next save."""

    def __init__(self, group: Group, stager: StateStager) -> None:
        self._group = group
        self._stager = stager
        self._copies: dict[str, _Copy] = {}

    def note(self, name: str) -> None:
        self._copies.pop(name, None)
        snapshot = self._stager.look_at_weights()
        marks = _marks(snapshot)
        if same := next((copy for copy in self._copies.values() if copy.marks == marks), None):
            self._copies[name] = same
        else:
            self._copies[name] = _Copy(_on_host(snapshot), marks)

    def unsaved(self, name: str) -> Snapshot | None:
        """Give the weights of a name that no checkpoint has yet."""
        return self._copies[name].snapshot if name in self._copies else None

    def add_changed(self, snapshot: Snapshot, names: list[str]) -> None:
        """Add the copies that differ from the weights now. All processes must call this together."""
        copies, self._copies = self._copies, {}
        if not names:
            return
        now = _marks(self._stager.look_at_weights()) if copies else {}
        changed = {name: [o for o in c.marks if c.marks[o] != now.get(o)] for name, c in copies.items()}
        first_names = {name: min(n for n in copies if copies[n] is copy) for name, copy in copies.items()}
        everyone = self._group.share("a save", (changed, first_names))
        by_first_name: dict[tuple[int, str], list[str]] = {}
        for name in names:
            callers = [rank for rank, (theirs, _) in enumerate(everyone) if name in theirs]
            if not (owners := sorted({owner for rank in callers for owner in everyone[rank][0][name]})):
                continue
            if sharing := by_first_name.get(key := (callers[0], everyone[callers[0]][1][name])):
                sharing.append(name)
                continue
            part = _only(copies[name].snapshot, owners) if name in copies else Snapshot()
            if len(callers) < self._group.size:
                self._group.on_each("a save", partial(_require_whole, part, name))
                part = Snapshot(*self._group.broadcast((part.objects, part.left_out), callers[0]))
            by_first_name[key] = [name]
            snapshot.add_kept(by_first_name[key], part)

    def changed_since(self, stored: dict[str, ObjectEntry], name: str) -> Snapshot:
        """For a call after the loop, which only process 0 may have made: what differs from `stored`."""
        live = self._stager.look_at_weights()
        owners = [owner for owner, now in live.objects.items() if _differs(now, stored.get(owner))]
        snapshot, part = Snapshot(trained=live.trained), _only(live, owners)
        _require_whole(part, name)
        if owners:
            snapshot.add_kept([name], _on_host(part))
        return snapshot


def _marks(snapshot: Snapshot) -> Marks:
    return {
        owner: {name: contents(tensor) for name, tensor in captured.tensors.items()}
        for owner, captured in snapshot.objects.items()
    }


def _on_host(snapshot: Snapshot) -> Snapshot:
    for captured in snapshot.objects.values():
        captured.tensors.update({name: t.to("cpu", copy=True) for name, t in captured.tensors.items()})
    return snapshot


def _only(snapshot: Snapshot, owners: list[str]) -> Snapshot:
    return Snapshot(
        {owner: snapshot.objects[owner] for owner in owners}, {o: snapshot.left_out[o] for o in owners}
    )


def _differs(now: Captured, stored: ObjectEntry | None) -> bool:
    """Of a sharded tensor, process 0 holds the first piece."""
    entries = stored.tensors if stored else {}
    sums = {name: (entry.pieces[0] if entry.pieces else entry).checksum for name, entry in entries.items()}
    return any(describe(tensor).checksum != sums.get(name) for name, tensor in now.tensors.items())


def _require_whole(part: Snapshot, name: str) -> None:
    if any(captured.shards for captured in part.objects.values()):
        raise OnwardError(
            f"run.keep({name!r}) cannot hold these weights: they are sharded, and no checkpoint has them. "
            "Call it in every process, inside the loop."
        )
