"""Where a run's loop stands."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Self

from onward import seeds
from onward.checkpoint.manifest import Progress
from onward.data.plan import Limits, Position


class Phase(Enum):
    """Names the stages of one start of a run, in their order."""

    REPLAYING = auto()
    """The code now running ran before the checkpoint was taken, so its effects are dropped."""
    STARTING = auto()
    """Before the first step."""
    RUNNING = auto()
    WITNESSING = auto()
    """Saved for a stop. One more step is computed as a witness, and nothing of it is logged or kept."""
    ENDED = auto()
    STOPPED = auto()
    """By a signal or the time limit."""
    FAILED = auto()
    CLOSED = auto()


@dataclass
class LoopState:
    """Holds the position in the data and the phase."""

    position: Position = field(default_factory=Position)
    phase: Phase = Phase.STARTING
    epoch_begun: bool = False
    """The code at the top of the epoch has run, or is running."""
    ended_for_good: bool = False
    """By `run.finish()`."""
    was_interrupted: bool = False
    """An exception has left a loop, and no step or epoch has begun since."""
    loop_ends: list[int] = field(default_factory=list)
    """The last step of each earlier loop of the run."""
    began_at: int = 0
    """The step at which this start has entered the loop."""
    is_past: bool = False
    """A later loop has saved, so this one and the code after it only run again."""

    @classmethod
    def resumed_from(cls, saved: Progress) -> Self:
        limits = Limits(*saved.grouped_by) if saved.grouped_by else None
        position = Position(saved.step, saved.epoch, saved.offset, saved.batch_index, saved.examples, limits)
        ends = list(saved.loop_ends)
        return cls(position, Phase.REPLAYING, saved.epoch_begun, saved.ended_for_good, loop_ends=ends)

    @property
    def first_step(self) -> int:
        """How many steps the earlier loops have taken."""
        return self.loop_ends[-1] if self.loop_ends else 0

    @property
    def is_at_an_earlier_end(self) -> bool:
        """Whether this step's checkpoint belongs to the loop before."""
        return bool(self.loop_ends) and self.position.step == self.first_step

    @property
    def salt(self) -> list[int]:
        """What sets the seeds of this loop's epochs apart from those of earlier loops."""
        return [len(self.loop_ends)] if self.loop_ends else []

    @property
    def is_replaying(self) -> bool:
        return self.phase is Phase.REPLAYING

    @property
    def is_recorded(self) -> bool:
        """Whether what the code now logs and keeps counts."""
        return self.phase not in (Phase.REPLAYING, Phase.WITNESSING) and not self.is_past

    @property
    def is_healthy(self) -> bool:
        """Whether the loop is under way, and no exception has cut a step short."""
        return self.phase in (Phase.STARTING, Phase.RUNNING, Phase.WITNESSING) and not self.was_interrupted

    @property
    def is_before_first_step(self) -> bool:
        return self.phase in (Phase.REPLAYING, Phase.STARTING)

    @property
    def moment(self) -> seeds.Moment:
        return seeds.Moment(self.position.step, self.position.epoch)

    def progress(self, ended: bool) -> Progress:
        """Describe this state for a manifest."""
        limits = self.position.grouped_by
        fields: dict[str, Any] = vars(self.position) | {"grouped_by": list(limits) if limits else None}
        fields |= {"epoch_begun": self.epoch_begun, "loop_ends": list(self.loop_ends)}
        return Progress(**fields, ended=ended, ended_for_good=self.ended_for_good)
