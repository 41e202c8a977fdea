"""What an adapter for another trainer needs of a run, beyond what a loop of one's own does."""

from onward.data.plan import Position
from onward.errors import OnwardError
from onward.run.kill_plan import drill_directory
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
