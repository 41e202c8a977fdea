"""The frozen description of a run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from onward.checkpoint.checkpointer import SavePolicy
from onward.distributed.sharded.units import Unit
from onward.intervals import Interval
from onward.run.kill_plan import Location
from onward.script_seeds import ScriptSeed


@dataclass(frozen=True)
class TaskSpec:
    """Describes the task of a run that the trainer drives."""

    task: object
    identity: Mapping[str, Any]
    """The settings and data that decide the result."""
    script_seed: ScriptSeed
    """As it was before the trainer seeded anything."""
    units: list[Unit]
    """Those of the model, if it is sharded."""
    has_test_split: bool
    seconds_spent: float
    """On building the data and the model, which counts towards the time limit."""
    never_left_out: Collection[Tensor]
    """Parameters that a restart would not build the same, frozen or not."""


@dataclass(frozen=True)
class RunSpec:
    """Holds a run's options, which are checked and do not change."""

    location: Location
    seed: int | None
    saving: SavePolicy
    log_every: Interval
    threads: int | None
    time_limit: float | None
    requeue: bool
    accept_changes: bool
    task: TaskSpec | None = None
    """None for the user's own loop."""

    @property
    def seconds_left(self) -> float | None:
        return self.time_limit and self.time_limit - (self.task.seconds_spent if self.task else 0.0)

    @property
    def identity(self) -> dict[str, Any]:
        """The part of the identity that is known before the folder is read."""
        return {
            **({} if self.seed is None else {"seed": self.seed}),
            **(self.task.identity if self.task else {}),
        }
