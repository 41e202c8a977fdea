"""What a `Run` is told besides its objects."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from onward.intervals import Interval
from onward.script_seeds import ScriptSeed


@dataclass
class TrainerLink:
    """The little that the trainer needs beyond the public interface."""

    identity: Mapping[str, Any] = field(default_factory=dict)
    script_seed: ScriptSeed | None = None
    """As it was before the trainer seeded anything."""
    seconds_spent: float = 0.0
    between_steps: Callable[[bool], None] = lambda is_last: None
    """Runs at each boundary, after any restore and before any save."""
    before_save: Callable[[], None] = lambda: None
    best: Callable[[], dict[str, int]] | None = None
    """All names that begin with "best", with their steps. They move down as better checkpoints come."""
    task: object = None
    is_sharded: bool = False
    scores_at_end: bool = False
    seeds_around_slices: bool = False
    """The trainer seeds what it runs before and after the slices, since mostly there is nothing."""
    never_left_out: Collection[Any] = ()
    """Parameters that a restart would not build the same, frozen or not."""
    changed_only_by_updates: Collection[str] = ()
    """Tracked objects that stand still until the trainer has called `Saver.await_copy`."""


@dataclass
class Options:
    seed: int | None
    save_every: Interval | None
    keep: int
    threads: int | None
    time_limit: float | None
    requeue: bool
    deterministic: bool
    accept_changes: bool
    leave_out_frozen: bool
    trackers: list[str]
