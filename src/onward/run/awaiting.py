"""Waits for a batch. No step is under way then, so a failure or a stop can still save the boundary."""

from functools import partial

from onward.data.plan import Planned
from onward.distributed.slices import Sliced
from onward.errors import RunFailure
from onward.run.batch_sources import BatchSource, Load
from onward.run.choosing_sources import DataSpec
from onward.run.context import RunContext
from onward.run.rescue import can_save_alone, may_change_state, reading_moves_state, rescue, stop_alone
from onward.run.state import Phase
from onward.run.stops import Overdue


def await_batch(
    context: RunContext, data: DataSpec, source: BatchSource, load: Load
) -> tuple[Planned, Sliced] | None:
    stops = context.stops
    context.account.switch("waiting for data")
    try:
        try:
            stops.may_interrupt = partial(_may_interrupt, context, data, source)
            return load()
        finally:
            stops.may_interrupt = None
            context.account.switch("training")
    except Overdue:
        if stops.signal:
            stop_alone(context)
        rescue(context)
        raise RunFailure(f"The batch of step {context.state.position.step + 1} has not come.") from None
    except Exception:
        if context.state.phase is Phase.RUNNING and _leaves_state_alone(context, data, source):
            rescue(context)
        raise


def _may_interrupt(context: RunContext, data: DataSpec, source: BatchSource) -> bool:
    """Only where that leads to a save. Otherwise the batch may yet come in time for one."""
    if context.state.phase is Phase.WITNESSING:
        return True
    # Rank 0 is in its step by now, which only the trainer can take back.
    is_saved = context.group.is_rank_zero or context.spec.task is not None
    return is_saved and can_save_alone(context) and _leaves_state_alone(context, data, source)


def _leaves_state_alone(context: RunContext, data: DataSpec, source: BatchSource) -> bool:
    if source.place and reading_moves_state(context):
        return False
    collate = getattr(data.data, "collate_fn", data.collate)
    return source.loads_in_workers or not may_change_state(
        context, {"data": data.dataset, "collate": collate}
    )
