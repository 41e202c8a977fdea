"""The `Run` of an adapter, whose loop belongs to another library's trainer."""

import sys
from collections.abc import Callable
from typing import Any

from onward.distributed.wrappers import order_sums
from onward.run.iterator import LoopIterator
from onward.run.loop import Driver
from onward.run.run import Run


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
