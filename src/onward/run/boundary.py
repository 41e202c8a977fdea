"""What happens between two steps: the processes sync, the callbacks run, and the run may save or stop.

This is the only place where a run saves or stops, and so the only one where a resume can land.
"""

import signal
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

from onward import seeds
from onward.checkpoint.manifest import Manifest
from onward.distributed.group import PeerLost
from onward.errors import RunFailure
from onward.metrics.progress import say
from onward.run import ranks
from onward.run.context import RunContext
from onward.run.state import LoopState, Phase
from onward.run.stops import Stopped, requeue_slurm_job


def at_start(context: RunContext, data: Mapping[str, Any]) -> None:
    """Start the callbacks and the search for state. A resume undoes what `on_start` does to state."""
    context.callbacks.call("before_loop", context)
    task = {"task": context.spec.task.task} if context.spec.task else {}
    context.tracked.begin_loop({**task, **data})
    context.checkpointer.restorer.check_first_values()
    if has_starts := context.callbacks.runs_users_code("on_start"):
        context.seed_code("start callback")
    context.callbacks.start(context.run)
    if has_starts:
        context.tracked.found.changes.take_new_settings()


def sync(context: RunContext, occasion: str, has_work_ahead: bool = False) -> None:
    """Agree on signals, kept names and `finish()`, which any one process may have had, and join the logs."""
    state, stops, checkpointer = context.state, context.stops, context.checkpointer
    if has_work_ahead:
        stops.check_the_clock(checkpointer.writer.longest_seconds)
    own = stops.signal, checkpointer.requests(), state.ended_for_good, context.metrics.outbox()
    everyone = context.group.share(f"{occasion} after step {state.position.step}", own)
    signals, requests, endings, outboxes = zip(*everyone, strict=True)
    stops.agree(signals)
    checkpointer.agree(requests)
    state.ended_for_good = any(endings)
    context.metrics.settle(outboxes)


def should_stop(context: RunContext) -> bool:
    """Ask during long work between steps. All processes must ask together."""
    sync(context, "a validation", has_work_ahead=True)
    context.stops.forgo_witness()
    return context.stops.is_agreed


def write_rows(context: RunContext, ends_window: bool, is_healthy: bool = True) -> None:
    """End a step's logging. Its rows normally wait for the next sync, but `on_log` needs them now."""
    step = context.state.position.step
    context.metrics.end_step(step, ends_window)
    if is_healthy and context.callbacks.runs_users_code("on_log"):
        sync(context, "the log")
        if rows := context.group.broadcast(context.metrics.step_rows, 0):
            context.seed_code("log callback", step)
        for split, values in rows:
            context.callbacks.hand_over_row(context.run, split, dict(values))


def before_step(context: RunContext, is_epoch: bool = False) -> None:
    """Pass the boundary, once synced. With `is_epoch`, a whole epoch of the user's own loader comes next."""
    state, checkpointer = context.state, context.checkpointer
    checkpointer.writer.check()
    _arrive(context, is_last=False)
    if state.ended_for_good:  # by a callback, just now
        return
    is_due = checkpointer.is_epoch_due if is_epoch else checkpointer.is_step_due
    if is_due(state.position) or context.stops.is_agreed or checkpointer.has_news(state.is_before_first_step):
        save(context)
    if context.stops.is_agreed:
        context.account.switch("saving")
        checkpointer.writer.wait()
        if is_epoch or state.is_before_first_step:
            stop(context)
        state.phase = Phase.WITNESSING
        return
    if state.position.step == state.began_at + 1:  # when the optimizers have their state
        checkpointer.writer.prepare()
    state.phase = Phase.RUNNING
    context.callbacks.call("after_boundary", context)


def at_end(context: RunContext) -> None:
    """Pass the last boundary, and save the run as ended."""
    state, checkpointer = context.state, context.checkpointer
    context.tracked.found.is_at_the_end = True
    if state.is_past:
        checkpointer.restorer.restore_again()
        state.phase = Phase.ENDED
        return
    sync(context, "the end")
    write_rows(context, ends_window=True)
    sync(context, "the end")
    _arrive(context, is_last=True)
    if context.stops.is_agreed:
        save(context)
        stop(context)
    if checkpointer.saved != state.progress(ended=True) or checkpointer.has_news(state.is_before_first_step):
        save(context, ended=True)
    with context.account.of("saving"):
        checkpointer.writer.wait()
    sync(context, "the end")
    if context.stops.is_agreed:  # by a signal during that save, and whatever follows the loop must not begin
        stop(context)
    state.phase = Phase.FAILED if state.phase is Phase.FAILED else Phase.ENDED
    _report_end(context, context.group.share("the end", checkpointer.writer.fault)[0])


def save(context: RunContext, ended: bool = False) -> None:
    if context.state.is_at_an_earlier_end:  # which a restart needs, and goes on from
        return
    with context.account.of("saving"):
        _save(context, ended)


def _save(context: RunContext, ended: bool) -> None:
    context.callbacks.call("on_save", context)
    context.data_check.before_save()
    progress, checkpointer, log = context.state.progress(ended), context.checkpointer, context.log

    def describe(kept: dict[str, int]) -> Manifest:
        return Manifest(
            log=log.mark(context.metrics.open_window()),
            progress=progress,
            kept=kept,
            identity=dict(checkpointer.restorer.identity),
            hyperparameters=checkpointer.restorer.hyperparameters.built,
            environment=log.environment,
            inexact=log.inexact,
            processes=checkpointer.restorer.processes,
            is_scored_at_end=bool(context.spec.task and context.spec.task.has_test_split),
            needs_same_processes=checkpointer.needs_same_processes,
            seed_origin=context.seed.origin,
            witness=checkpointer.witness,
            accepted_causes=sorted(checkpointer.accepted_causes),
        )

    checkpointer.save(progress, describe)
    context.callbacks.call("after_save", context)


def _arrive(context: RunContext, is_last: bool) -> None:
    state, checkpointer, restorer = context.state, context.checkpointer, context.checkpointer.restorer
    if state.is_replaying:
        restorer.restore_again()
        state.phase = Phase.STARTING
    if state.phase is Phase.STARTING:
        if not context.spec.task:  # whose data is in its identity from the start
            context.data_check.at_first_boundary(context.seed.was_left_to_chance)
        ranks.require_alike(context.group, restorer.identity | restorer.hyperparameters.built)
        if not (restorer.manifest or checkpointer.needs_same_processes):
            ranks.start_alike(context.group, context.tracked)
        context.log.begin_training()
        state.began_at = state.position.step
    seeds.set_now(state.moment)  # or it would be the last step's, unless the run has just resumed
    context.callbacks.call("on_boundary", context, is_last)
    if context.callbacks.runs_users_code("on_log"):  # which may have called finish() in one process
        sync(context, "the callbacks")


def stop(context: RunContext) -> NoReturn:
    """Leave the process once the save is durable."""
    state, stops, saved = context.state, context.stops, context.checkpointer.saved
    context.checkpointer.writer.wait()
    assert saved is not None
    if not state.was_interrupted:
        with suppress(PeerLost):
            context.callbacks.call("before_stop", context)
    state.position, step = LoopState.resumed_from(saved).position, saved.step
    assert stops.signal is not None
    # SIGTERM may be scancel's, and a job that has not got anywhere would be requeued for ever.
    is_out_of_time = stops.signal in (signal.SIGALRM, signal.SIGUSR1) and not state.is_before_first_step
    state.phase = Phase.STOPPED
    context.log.event("stop", step, reason=stops.reason, **context.log.pace(step))
    context.close()
    say(f"{context.folder}: saved step {step} and stopped for {stops.reason}. The same command resumes.")
    if context.spec.requeue and is_out_of_time and context.group.is_rank_zero:
        requeue_slurm_job()
    with suppress(PeerLost):  # torchrun ends the others as soon as one has left
        context.group.share("the exit", None)
    raise Stopped(128 + stops.signal)


def _report_end(context: RunContext, fault: str | None) -> None:
    step = context.state.position.step
    if fault is None:
        context.log.event("finish", step, **context.log.pace(step))
        return
    failure = RunFailure(
        f"{context.folder} has failed: {fault}.\n`onward check` lists its healthy checkpoints."
    )
    if context.spec.task:
        raise failure
    say(str(failure))  # a search over settings must go on to its next run
    context.log.event("fail", step, reason=fault)
