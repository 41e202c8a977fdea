"""What the processes of a run must have in common, and what is done where they do not."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from onward.errors import OnwardError
from onward.loop.environment import describe_environment
from onward.loop.identity import changes_between, table
from onward.parallel.group import Group
from onward.store.division import Key, differences, outline, share_of
from onward.store.snapshot import Snapshot
from onward.store.tracked import STREAM, Captured, Tracked


def require_alike(group: Group, values: Mapping[str, Any]) -> None:
    leaders, *others = group.share("the start", dict(values))
    for rank, other in enumerate(others, start=1):
        if changes := changes_between(leaders, other):
            rows = table(changes, ("setting", "process 0", f"process {rank}"))
            raise OnwardError(
                f"The processes of one run differ:\n\n{rows}\n\nGive all the same folder, seed and data. "
                "Onward gives each its own share of the data and its own random numbers."
            )


def unlike_machines(group: Group) -> list[str]:
    """Which process computes a slice matters after all, if they compute differently."""
    leaders, *others = group.share("the start", describe_environment() if group.size > 1 else {})
    found = {key: pair for other in others for key, pair in changes_between(leaders, other).items()}
    return [f"{key} is {a} in one process and {b} in another" for key, (a, b) in found.items()]


def start_alike(group: Group, tracked: Tracked) -> None:
    """Give every process the tracked state of process 0."""
    if group.size == 1:
        return
    objects = {name: tracked.capture(name) for name in tracked.parts if name != STREAM}
    own = outline({name: captured for name, captured in objects.items() if not captured.shards})
    leaders = group.on_leader("the start", lambda: own)
    differing = {name for keys in group.share("the start", differences(own, leaders)) for name, _ in keys}
    for name in filter(differing.__contains__, objects):
        captured = group.on_leader("the start", partial(_on_cpu, objects[name]))
        if not group.is_leader:
            tracked.adopt(name, captured)


def divide(group: Group, snapshot: Snapshot) -> set[Key] | None:
    """The tensors that this process is to write, or None for all. Notes in `snapshot` which are its own."""
    if group.size == 1:
        return None
    own = outline(snapshot.objects)
    leaders = group.on_leader("a save", lambda: own)
    differing = group.share("a save", differences(own, leaders))
    snapshot.own = differing[group.rank]
    return share_of(group.rank, leaders, differing)


def _on_cpu(captured: Captured) -> Captured:
    # Copies, because a view would take its whole base along.
    return captured._replace(tensors={name: t.to("cpu", copy=True) for name, t in captured.tensors.items()})
