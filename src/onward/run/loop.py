"""The loops that a `Run` hands out: what is seeded, and when the boundary is passed."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from onward import seeds
from onward.checkpoint.checkpointer import checked_name
from onward.checkpoint.discovery.counters import catch_up
from onward.data.plan import Planned, Position, at_least
from onward.data.streams import is_stream
from onward.distributed.group import PeerLost
from onward.distributed.sharded.units import Unit
from onward.distributed.slices import Sliced, Step
from onward.errors import OnwardError, RunFailure
from onward.metrics.metrics_log import loggable
from onward.metrics.progress import say
from onward.metrics.window import fetched
from onward.run import boundary
from onward.run.awaiting import await_batch
from onward.run.batch_sources import BatchSource, Load
from onward.run.choosing_sources import DataSpec
from onward.run.context import RunContext
from onward.run.exits import Exit
from onward.run.iterator import Loop, LoopIterator
from onward.run.named import NamedObjects
from onward.run.own_loaders import fresh_loaders
from onward.run.state import Phase

_AFTER_THE_SLICES = (sys.maxsize, -1)
_HALF_DONE = (
    "run.finish() may come after an exception, and the last step be half done. Nothing was saved, and the "
    "same command goes on from the last checkpoint. To end a run early, call finish() before the `break`."
)
_NESTED = (
    "Another loop of this Run is under way. An epoch has one `run.batches` or `run.steps`, and validation "
    "uses a plain DataLoader. A further loop may begin once this one has ended"
)
_NOT_ENDED = (
    "The loop before this one was left before its end, so a restart could not get back to this place. To end "
    "a loop early, call run.finish() before the `break`."
)


class _Row(NamedTuple):
    """The step that a logged value belongs to, its place in that step's sums, and its weight."""

    step: int
    place: tuple[int, int] = (0, -1)
    weight: float = 1.0


@dataclass
class Driver:
    """Another library's trainer, which has code to run at each start, and decides when the epochs end."""

    start: Callable[[], None] = lambda: None
    """Runs once the search for state has begun. A resume undoes its effects on state."""
    is_over: Callable[[], bool] = lambda: False
    """Is asked before each epoch. Unlike after `finish`, a restart asks again, and so may go on."""
    reachable: Mapping[str, Any] = field(default_factory=dict)
    """Where to look for state, beside the tracked objects and the user's variables."""


@dataclass
class LoopSpec:
    """Describes one call of `batches` or `steps`."""

    data: DataSpec
    source: BatchSource
    slices: int
    hand_out: Callable[[Sliced], Any]


class Loops:
    """Runs a run's loop over epochs and its loops over batches. `_each_step` is the training loop."""

    def __init__(self, context: RunContext, named: NamedObjects) -> None:
        self._context = context
        self._named = named
        self._state = context.state
        self._loops: list[weakref.ref[LoopIterator[Any]]] = []  # the outermost first
        self._until_epoch: int | None = None
        self._epoch_awaits_batches = self._is_unstarted = False
        self._step: Step | None = None
        self._row: _Row | None = None
        """Where a value that is logged now goes. None between steps."""
        self._handled_before: BaseException | None = None
        self._optimizer_steps = Counter[int]()  # as the epoch began
        self.exit = Exit(self._close_at_exit, context.note_failure)
        context.held.callback(self.exit.cancel)

    @property
    def step(self) -> int:
        return self._state.position.step + self._own_steps()

    def prepare(self) -> None:
        """Get ready for the loop that the script asks for: the first, the next, or an epoch's batches."""
        context, state = self._context, self._state
        if self._is_unstarted and self._loops[-1]() is None:  # as after `len(run.batches(loader))`
            self._loops.pop()
            self._is_unstarted, self._epoch_awaits_batches = False, bool(self._loops)
            self._until_epoch = self._until_epoch if self._loops else None
        if self._epoch_awaits_batches:
            return
        self.require_open()
        self.require_no_loop(_NESTED)
        if is_next := bool(self._loops):
            self._leave_loops(self._loops)
            self.require_open()
            if state.phase is not Phase.ENDED:
                raise OnwardError(_NOT_ENDED)
            self._loops, self._until_epoch = [], None
        restorer, named = context.checkpointer.restorer, self._named
        is_new = restorer.newest is None and not state.loop_ends
        if is_next or named.has_news or restorer.awaits_objects or (is_new and named.has_a_new_model()):
            context.begin_loop(named.for_the_next_loop(), is_next)
        if not state.loop_ends:
            context.settle_seed()

    def require_no_loop(self, message: str) -> None:
        outermost = self._loops[0]() if self._loops else None
        if outermost and self._state.phase is not Phase.ENDED and not outermost.was_left():
            raise OnwardError(f"{message}.")

    def epochs(self, until_epoch: int, driver: Driver | None = None) -> LoopIterator[int]:
        self.require_no_loop(_NESTED)
        self._until_epoch = until_epoch
        return self._watched(self._epochs(until_epoch, driver or Driver()), lambda: until_epoch)

    def start(self, spec: LoopSpec, epochs: int | None, steps: int | None) -> LoopIterator[Any]:
        epochs, steps = at_least(0, "epochs", epochs), at_least(0, "steps", steps)
        context, state, identity = self._context, self._state, {"slices": spec.slices, **spec.source.identity}
        if spec.data.data is None and (steps is None or epochs is not None or self._epoch_awaits_batches):
            raise OnwardError("A loop with no data set has no epochs. Use `run.batches(steps=N)` on its own.")
        context.data_check.follow(spec.data.dataset, state.is_replaying)
        until_step = None if steps is None else state.first_step + steps
        self._note_length(spec, self._until_epoch or epochs, until_step)
        if self._epoch_awaits_batches:
            if epochs is not None or steps is not None:
                raise OnwardError(
                    "Inside `run.epochs`, the batches take no epochs= or steps=. To end early, call "
                    "run.finish(); or drop the outer loop and give the length here."
                )
            # Data may differ from epoch to epoch, so it is compared only within the checkpoint's own.
            context.checkpointer.restorer.require(identity, compare=state.is_replaying)
            if self._own_steps():  # which were not the loop's after all
                context.log.renumber_rows(state.position.step)
            self._epoch_awaits_batches, epoch = False, state.position.epoch
            length = partial(spec.source.length, Position(epoch=epoch), epoch + 1, None)
            return self._watched(self._one_epoch(spec), length, spec.data.data)
        if epochs is None and steps is None:
            raise OnwardError(
                "The loop has no length. Give epochs= or steps=, or put it inside `run.epochs`."
            )
        context.checkpointer.restorer.require(identity)
        length = partial(spec.source.length, Position(), epochs, steps)
        return self._watched(self._all_epochs(spec, epochs, until_step), length, spec.data.data)

    def _each_step(self, spec: LoopSpec, until_epoch: int | None, until_step: int | None) -> Loop:
        context, state = self._context, self._state
        self._before_batches(spec)
        with closing(spec.source.steps(state.position, until_epoch, until_step)) as upcoming:
            for position, load in upcoming:
                self.require_open()
                self._require_room()
                boundary.sync(context, "the next step", has_work_ahead=True)
                if state.ended_for_good:
                    return
                state.position = position
                boundary.before_step(context)  # the callbacks, and a save if one is due or a stop asked for
                if state.ended_for_good:
                    return
                if (loaded := self._load(spec, load)) is None:  # a stream's epoch has ended
                    self._count(Planned(position, [], ends_epoch=True), is_step=False)
                    continue
                planned, data = loaded
                handed_out = spec.hand_out(data)
                state.was_interrupted, self._handled_before = False, sys.exception()
                try:
                    yield handed_out
                finally:  # a step that ends in `break` counts too
                    step, self._step, self._row = self._step, None, None
                    self._count(planned)
                if step:
                    step.require_whole_passes()

    def _before_batches(self, spec: LoopSpec) -> None:
        context, state, changes = self._context, self._state, self._context.tracked.found.changes
        changes.data, changes.is_stream = spec.data.dataset, is_stream(spec.data.dataset)
        if spec.source.place:
            context.checkpointer.restorer.follow(spec.source.place)
        if state.epoch_begun:
            changes.note_first_batch()
        if state.is_before_first_step:
            done = state.position.batch_index if state.epoch_begun else self.step - state.first_step
            self._catch_up(self._loops[-1], done)

    def _require_room(self) -> None:
        """Refuse to lengthen a loop that later ones have built on. Accepting that leaves it as it was."""
        context, state = self._context, self._state
        if state.is_past and not state.ended_for_good and not context.checkpointer.restorer.accepts_changes:
            raise OnwardError(
                f"{context.folder}: loop {len(state.loop_ends) + 1} ended at step {state.position.step}, and "
                "the script now asks more of it, but later loops have trained on from there. Nothing was "
                "written. Put its length back, or branch from that step with `onward fork`."
            )
        state.ended_for_good |= state.is_past

    def _catch_up(self, loop: weakref.ref[LoopIterator[Any]], done: int) -> None:
        found, at = self._context.tracked.found, self._state.position
        if (iterator := loop()) and not self._context.spec.task:
            progress = {"step": at.step, "epoch": at.epoch, "batch_index": at.batch_index}
            found.lost |= {
                lost.name: lost for lost in catch_up(iterator, done, progress, found.changes.source)
            }

    def _load(self, spec: LoopSpec, load: Load) -> tuple[Planned, Sliced] | None:
        """Load the next batch. In a run that has saved for a stop, it or its step is the witness."""
        context = self._context
        is_stopping, loaded = self._state.phase is Phase.WITNESSING, None
        try:
            loaded = await_batch(context, spec.data, spec.source, load)
            if loaded:
                context.callbacks.call("on_batch", context, loaded[1])
        except Exception:
            if not is_stopping:  # when the signal may have reached the loader's workers too
                raise
        if is_stopping:
            wishes = context.group.share("the stop", (bool(loaded), context.stops.has_time_for_a_witness))
            has_batch, has_time = map(all, zip(*wishes, strict=True))
            self._state.was_interrupted = not has_batch
            if not (has_batch and has_time):
                boundary.stop(context)
        return loaded

    def hand_out_batch(self, data: Sliced) -> Any:
        rank, step = self._context.group.rank, self._state.position.step
        self._row = _Row(step + 1, (0, rank), len(data.examples[rank]) if rank < len(data.examples) else 0)
        self._context.seed_code("step", step, 0, rank)
        return next(iter(data.batches.values()))

    def hand_out_step(self, count: Callable[[Any], Any] | None, units: list[Unit], data: Sliced) -> Step:
        context, number = self._context, self._state.position.step
        seeds.set_now(self._state.moment)
        self._step = Step(context.group, context.seed.value, number, data, count, context.tracked, units)
        self._row = _Row(number + 1)
        if not context.spec.task:  # the trainer seeds only where it runs code that may draw
            self._step.seed_before()
        return self._step

    def log(self, split: str, values: Mapping[str, Any]) -> None:
        context = self._context
        if row := self._row:
            if row.place == _AFTER_THE_SLICES:
                context.metrics.require_new(row.step, row.place, split, values)
            place, weight = self._step.place() if self._step else (row.place, row.weight)
            if weight and (place[1] >= 0 or context.group.is_rank_zero):
                context.callbacks.call("on_values", split, place, values)
            if weight and self._state.is_recorded:
                context.metrics.add(row.step, place, weight, split, values)
        elif self._state.is_recorded:
            context.metrics.write(self.step, split, values)
            if values and context.callbacks.runs_users_code("on_log"):
                plain = {name: fetched(loggable(name, value)) for name, value in values.items()}
                context.callbacks.hand_over_row(context.run, split, plain)

    def keep(self, name: str) -> None:
        checkpointer, name = self._context.checkpointer, checked_name(name)
        if self._context.spec.task and name.startswith("best"):
            raise OnwardError(f"The trainer gives the names that begin with 'best', so {name!r} is taken.")
        if self._state.phase is Phase.ENDED:
            self._amend_the_end(name)
        elif self._state.is_recorded:
            checkpointer.keep(name)

    def _amend_the_end(self, name: str | None) -> None:
        checkpointer, state = self._context.checkpointer, self._state
        if not state.is_past and (saved := checkpointer.saved):
            ended_for_good = saved.ended_for_good if state.is_at_an_earlier_end else state.ended_for_good
            checkpointer.writer.amend_newest(name, ended_for_good)

    def finish(self) -> None:
        state, outermost = self._state, self._loops[0]() if self._loops else None
        if state.phase is Phase.WITNESSING:
            return
        if any((loop := reference()) and loop.is_running for reference in self._loops):  # from a callback
            state.ended_for_good |= not state.is_replaying
            return
        loop_was_left = bool(self._loops) and (outermost is None or outermost.was_left())
        for reference in self._loops[1:]:
            if inner := reference():
                inner.was_left()
        error = sys.exception()
        is_handling = error is not self._handled_before and not isinstance(error, StopIteration | None)
        if state.was_interrupted or (is_handling and (self._row or self._epoch_awaits_batches)):
            if error is None or not state.was_interrupted:
                raise OnwardError(_HALF_DONE)
            if state.phase is not Phase.CLOSED:  # in an `except` or `finally`, where it would hide the cause
                say(_HALF_DONE)
            return
        if loop_was_left:
            self._leave_loops(self._loops)
        self.require_open()
        if state.is_replaying and self._loops:
            return
        state.ended_for_good = True
        if state.phase is Phase.ENDED:
            self._amend_the_end(None)
        elif loop_was_left:
            self._end_after_a_break()

    def leave(self) -> None:
        self._leave_loops(self._loops)
        if not self._loops and self._state.phase is not Phase.CLOSED and self._context.seed.origin:
            self._context.seed.leave_to_script()

    def require_open(self) -> None:
        self.exit.raise_put_off()
        if self._state.phase is Phase.CLOSED:
            raise OnwardError(f"This Run on {self._context.folder} is closed. Make a new one to go on.")

    def _note_length(self, spec: LoopSpec, epochs: int | None, steps: int | None) -> None:
        """Record it for `onward status`, unless the trainer or an earlier epoch has."""
        run_file = self._context.log.run_file
        if not run_file.length:
            likely = spec.source.likely_last_step(self._state.position, epochs, steps)
            run_file.length = {"steps": steps, "epochs": epochs} if likely is None else {"steps": likely}

    def _epochs(self, until_epoch: int, driver: Driver) -> Loop:
        context, state, restorer = self._context, self._state, self._context.checkpointer.restorer
        with self._whole_loop(driver.reachable):
            driver.start()
            self._catch_up(self._loops[0], state.position.epoch)
            if state.is_replaying:
                restorer.restore_again(is_top_of_epoch=state.epoch_begun)
                state.phase = Phase.REPLAYING if state.epoch_begun else Phase.STARTING
            manifest = restorer.manifest
            had_no_batches = bool(manifest and not (manifest.progress.epoch_begun or manifest.progress.ended))
            while state.position.epoch < until_epoch and not driver.is_over():
                self.require_open()
                self._require_room()
                boundary.sync(context, "the next epoch", has_work_ahead=had_no_batches)
                if had_no_batches and not state.ended_for_good:
                    self._between_own_epochs()
                if state.ended_for_good:
                    break
                self._begin_epoch()
                try:
                    with self._own_loaders():
                        yield state.position.epoch
                finally:
                    had_no_batches = self._epoch_awaits_batches
                    self._end_epoch()

    def _begin_epoch(self) -> None:
        context, state = self._context, self._state
        context.tracked.begin_epoch(state.is_replaying)
        state.epoch_begun = self._epoch_awaits_batches = True
        self._optimizer_steps = context.tracked.optimizer_steps()
        if not state.position.examples:  # so the whole epoch may be the user's own
            context.account.switch("training")
        context.seed_code("epoch start", state.position.epoch, *state.salt)
        state.was_interrupted, self._handled_before = False, sys.exception()

    def _end_epoch(self) -> None:
        context, state, own_steps = self._context, self._state, self._own_steps()
        if self._epoch_awaits_batches and not (state.position.examples or context.tracked.has_optimizers):
            own_steps = 1
        context.checkpointer.needs_same_processes |= own_steps > 0
        self._epoch_awaits_batches = self._is_unstarted = False
        self._leave_loops(self._loops[1:])
        del self._loops[1:]
        context.tracked.end_epoch()
        state.position = replace(state.position.next_epoch(), step=state.position.step + own_steps)
        state.epoch_begun = False
        if state.is_replaying:
            state.phase = Phase.STARTING
        if own_steps and state.is_healthy:
            self._call_on_step_end()

    def _own_steps(self) -> int:
        """Count the optimizer steps of this epoch, in a run that has had no batch from Onward."""
        if not self._epoch_awaits_batches or self._state.position.examples or self._state.is_replaying:
            return 0
        return max((self._context.tracked.optimizer_steps() - self._optimizer_steps).values(), default=0)

    def _between_own_epochs(self) -> None:
        restorer, run_file = self._context.checkpointer.restorer, self._context.log.run_file
        if restorer.manifest:
            restorer.identity = restorer.manifest.identity | restorer.identity
        run_file.length = run_file.length or {"epochs": self._until_epoch}
        boundary.before_step(self._context, is_epoch=True)

    def _own_loaders(self) -> AbstractContextManager[None]:
        """Reset loaders until an epoch has had batches from Onward. A run of format 1 goes on as it began."""
        context, position = self._context, self._state.position
        if position.examples > position.offset or not context.seed.origin:
            return nullcontext()
        tracked = context.tracked.objects.values()
        return fresh_loaders(context.order_seed, position.epoch, tracked, lambda: self._epoch_awaits_batches)

    def _one_epoch(self, spec: LoopSpec) -> Loop:
        self._is_unstarted = False
        try:
            yield from self._each_step(spec, self._state.position.epoch + 1, None)
        finally:
            self._context.account.switch("validating")
            self._context.seed_code("epoch end", self._state.position.epoch, *self._state.salt)

    def _all_epochs(self, spec: LoopSpec, epochs: int | None, steps: int | None) -> Loop:
        with self._whole_loop({"dataset": spec.data.data, "collate": spec.data.collate}):
            if spec.source.draws_ahead and self._state.is_replaying:
                self._context.checkpointer.restorer.restore_again()
                self._state.phase = Phase.STARTING
            yield from self._each_step(spec, epochs, steps)

    def _count(self, planned: Planned, is_step: bool = True) -> None:
        """Move past a step, and finish its row of the log."""
        context, state = self._context, self._state
        after = planned.position.after(len(planned.examples)) if is_step else planned.position
        next_up = after.next_epoch() if planned.ends_epoch else after
        state.position = after if state.epoch_begun else next_up
        if is_step and state.is_healthy:
            self._row = _Row(after.step, _AFTER_THE_SLICES)
            try:
                self._call_on_step_end()
            finally:
                self._row = None
        if state.phase is Phase.WITNESSING:
            boundary.stop(context)
        if state.phase is not Phase.CLOSED:
            ends_window = context.spec.log_every.is_due(next_up.step, next_up.epoch, next_up.batch_index)
            boundary.write_rows(context, ends_window, state.is_healthy)

    def _call_on_step_end(self) -> None:
        context = self._context
        if context.callbacks.runs_users_code("on_step_end"):
            context.seed_code("step callback", self._state.position.step)
        context.callbacks.call("on_step_end", context.run)
        context.callbacks.call("after_step", context)

    @contextmanager
    def _whole_loop(self, data: Mapping[str, Any]) -> Iterator[None]:
        context, state = self._context, self._state
        self._is_unstarted = False
        context.stops.listen()
        try:
            boundary.at_start(context, data)
            yield
            self.require_open()
            state.was_interrupted = False
            boundary.at_end(context)
        except GeneratorExit:
            # A `break` may come before the step's work, or mean a pause. Only finish() tells of an end.
            if state.ended_for_good and state.phase is not Phase.CLOSED:
                self._end_after_a_break()
            raise
        finally:
            context.callbacks.call("after_loop", context)
            context.stops.stop_listening()
            context.account.switch("validating")
            seeds.set_now(state.moment)
            context.seed.leave_to_script(len(state.loop_ends))

    def _end_after_a_break(self) -> None:
        try:
            boundary.at_end(self._context)
        except PeerLost as lost:
            raise RunFailure(
                f"{lost}\nThe end was not saved. With a `break`, every process must call run.finish()."
            ) from lost

    def _watched(self, loop: Loop, length: Callable[[], int | None], data: Any = None) -> LoopIterator[Any]:
        iterator = LoopIterator[Any](loop, self._state, self.exit, length, data)
        self._is_unstarted = True
        self._loops.append(weakref.ref(iterator))  # weakly, or it would never be let go of
        return iterator

    def _leave_loops(self, loops: list[weakref.ref[LoopIterator[Any]]]) -> None:
        for reference in reversed(loops):
            if (loop := reference()) is not None:
                loop.close()

    def _close_at_exit(self) -> None:
        if not self._context.is_forked:
            self._leave_loops(self._loops)
        self._context.close()
