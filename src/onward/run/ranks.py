"""What the processes of a run must have in common, and what is done where they do not."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from onward.checkpoint.division import differences, outline
from onward.checkpoint.identity import changes_between, table
from onward.checkpoint.tracked import STREAM, Captured, Tracked
from onward.distributed.group import Group
from onward.errors import OnwardError
from onward.run.environment import describe_environment


def require_alike(group: Group, values: Mapping[str, Any]) -> None:
    of_rank_zero, *others = group.share("the start", dict(values))
    for rank, other in enumerate(others, start=1):
        if changes := changes_between(of_rank_zero, other):
            rows = table(changes, ("setting", "process 0", f"process {rank}"))
            raise OnwardError(
                f"The processes of one run differ:\n\n{rows}\n\nGive all the same folder, seed and data. "
                "Onward gives each its own share of the data and its own random numbers."
            )


def unlike_machines(group: Group) -> list[str]:
    """Which process computes a slice matters after all, if they compute differently."""
    of_rank_zero, *others = group.share("the start", describe_environment() if group.size > 1 else {})
    found = {key: pair for other in others for key, pair in changes_between(of_rank_zero, other).items()}
    return [f"{key} is {a} in one process and {b} in another" for key, (a, b) in found.items()]


def start_alike(group: Group, tracked: Tracked) -> None:
    """Give every process the tracked state of process 0."""
    if group.size == 1:
        return
    objects = {name: tracked.capture(name) for name in tracked.parts if name != STREAM}
    own = outline(objects)
    of_rank_zero = group.on_rank_zero("the start", lambda: own)
    differing = {
        name for keys in group.share("the start", differences(own, of_rank_zero)) for name, _ in keys
    }
    for name in filter(differing.__contains__, objects):
        captured = group.on_rank_zero("the start", partial(_on_cpu, objects[name]))
        if not group.is_rank_zero:
            tracked.adopt(name, captured)


def _on_cpu(captured: Captured) -> Captured:
    # Copies, because a view would take its whole base along.
    tensors = {name: t[:0] if name in captured.shards else t for name, t in captured.tensors.items()}
    return captured._replace(tensors={name: t.to("cpu", copy=True) for name, t in tensors.items()})
