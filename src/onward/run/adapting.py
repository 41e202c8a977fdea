"""What an adapter for another trainer needs of a run, beyond what a loop of one's own does."""

import sys
from collections.abc import Callable
from typing import Any

from onward.data.plan import Position
from onward.distributed.wrappers import order_sums
from onward.errors import OnwardError
from onward.run.iterator import LoopIterator
from onward.run.kill_plan import drill_directory
from onward.run.loop import Driver
from onward.run.run import Run


def is_drill() -> bool:
    """Tell whether `onward drill` has started this process, so that files belong under `run.dir`."""
    return drill_directory() is not None


def start_at(run: Run, step: int, epoch: int = 0, batch_index: int = 0) -> None:
    """Make a new run count on from another trainer's place. A stream still begins its pass at the top."""
    context = run._context  # noqa: SLF001
    if context.checkpointer.saved or context.log.is_open:
        raise OnwardError(f"{context.folder} has begun, so it cannot start at step {step}. Use a new folder.")
    context.state.position = Position(step, epoch, batch_index=batch_index)
    context.log.start_at(step)


class DrivenRun(Run):
    """Adds what an adapter needs to `Run`."""

    @property
    def is_new(self) -> bool:
        """Whether the folder held no checkpoint when this start opened it."""
        return self._context.checkpointer.restorer.newest is None

    def epochs_until(
        self, is_over: Callable[[], bool], start: Callable[[], None], **reachable: Any
    ) -> LoopIterator[int]:
        """Like `epochs`, with the end, the code for each start and further roots as `Driver` has them."""
        self._loops.prepare()
        order_sums(self._context.group, self._context.tracked.parameters())
        return self._loops.epochs(sys.maxsize, Driver(start, is_over, reachable))

    def expect(self, steps: int | None, epochs: int | None) -> None:
        """Tell `onward status` how long the run is likely to be. Call it before the first batch."""
        self._context.log.run_file.length = {"steps": steps, "epochs": epochs}

    def wait_for_save(self) -> None:
        """Wait until the save that is under way is durable."""
        self._context.checkpointer.writer.wait()

    def raise_pending(self) -> None:
        """Raise a stop or an error that came as a `break` left the batches, where Python could not."""
        self._require_open()
