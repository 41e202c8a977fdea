"""Saves the last boundary after a failure, where the state is known to be as it was there.

The other processes may be dead or in the middle of a step, so rank 0 saves alone. That needs a state which
all hold alike.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from onward.checkpoint.division import outline
from onward.checkpoint.manifest import FOUND
from onward.data.streams import Cursor
from onward.distributed.group import PeerLost
from onward.errors import headline
from onward.metrics.progress import say
from onward.run import boundary
from onward.run.context import RunContext
from onward.run.state import Phase
from onward.run.stops import Stopped


@contextmanager
def saving_on_failure(context: RunContext) -> Iterator[None]:
    """For long work between two steps. If it fails, and the state is as it found it, that is saved."""
    before = _marks(context) if _may_save(context) else None
    try:
        yield
    except Exception:
        with suppress(Exception):  # as from a GPU that has failed
            if before is not None and before == _marks(context):
                rescue(context)
        raise


def rescue(context: RunContext) -> None:
    """Save before an exception goes on. A failure to do so must not hide it."""
    state = context.state
    if not _may_save(context):
        return
    try:
        _save_alone(context)
        say(f"{context.folder}: saved step {state.position.step}, which was complete. The failure follows.")
    except Exception as failure:
        say(f"{context.folder}: step {state.position.step} could not be saved either: {headline(failure)}")


def stop_alone(context: RunContext) -> NoReturn:
    """Stop for a signal that has come while a batch was awaited. Rank 0 saves, now or as a survivor."""
    state, signal = context.state, context.stops.signal
    assert signal is not None
    if not context.group.is_rank_zero:
        raise Stopped(128 + signal)
    if state.phase is not Phase.WITNESSING:
        _save_alone(context)
    state.was_interrupted = True  # so there is no witness
    with context.group.alone():
        boundary.stop(context)


def can_save_alone(context: RunContext) -> bool:
    if context.group.size == 1:
        return True
    checkpointer, last = context.checkpointer, context.checkpointer.writer.last
    if checkpointer.needs_same_processes or context.is_sharded or not context.metrics.has_all_values:
        return False
    if not context.group.is_rank_zero:
        return True
    # Only a save shows whether found state differs between the processes.
    was_compared = bool(last and FOUND in last.objects and last.found_pieces)
    is_alike = was_compared or not context.tracked.found.has_changes()
    return bool(last and is_alike and not (last.differs_by_process or last.needs_same_processes))


def reading_moves_state(context: RunContext) -> bool:
    """Tell whether a read changes the stream's state at once, which is then past the last boundary."""
    place = context.checkpointer.restorer.place
    return isinstance(place, Cursor) and place.has_state


def may_change_state(context: RunContext, used: Mapping[str, Any]) -> bool:
    """Tell whether the code of these objects can reach anything that is tracked, or has changed."""
    tracked = context.tracked
    return tracked.found.may_be_changed_by(used, also=[*tracked.objects.values(), tracked.state, context.run])


def _may_save(context: RunContext) -> bool:
    state, saved = context.state, context.checkpointer.saved
    is_new = saved is not None and saved.step < state.position.step and state.phase is Phase.RUNNING
    return is_new and context.group.is_rank_zero and can_save_alone(context)


def _marks(context: RunContext) -> Any:
    tracked = context.tracked
    return outline(
        {name: tracked.capture(name) for name in tracked.holders_of_weights()}
    ), tracked.found.digests(is_light=True)


def _save_alone(context: RunContext) -> None:
    with suppress(PeerLost):
        context.checkpointer.writer.wait()
    with context.group.alone():
        context.metrics.drop_after(context.state.position.step)
        boundary.save(context)
        context.checkpointer.writer.wait()
