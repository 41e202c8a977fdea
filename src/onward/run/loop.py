"""The loops that a `Run` hands out: what is seeded, and when the boundary is passed."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from onward import seeds
from onward.data.plan import Planned, at_least
from onward.distributed.slices import Sliced, Step
from onward.errors import OnwardError
from onward.intervals import Interval
from onward.metrics.progress import say
from onward.run.batch_sources import BatchSource
from onward.run.boundary import Boundary
from onward.run.iterator import Loop, LoopIterator
from onward.run.own_loaders import fresh_loaders
from onward.run.stream_source import StreamSource

_HALF_DONE = (
    "run.finish() may come after an exception, and the last step be half done. Nothing was saved, and the "
    "same command goes on from the last checkpoint. To end a run early, call finish() before the `break`."
)


@dataclass
class LoopSpec:
    """One call of `batches` or `steps`."""

    dataset: Any
    feed: BatchSource
    slices: int
    hand_out: Callable[[Sliced], Any]


class Loops:
    def __init__(self, boundary: Boundary, log_every: Interval) -> None:
        self._boundary = boundary
        self._log_every = log_every
        self._loops: list[weakref.ref[LoopIterator]] = []  # the outermost first
        self._until_epoch: int | None = None
        self._epoch_awaits_batches = False
        self._step: Step | None = None
        self._in_step = False
        self._batch_place = (0, 0), 1.0
        self._handled_before: BaseException | None = None
        self._optimizer_steps = Counter[int]()  # as the epoch began
        boundary.leave_loops = self.leave

    @property
    def step(self) -> int:
        return self._boundary.position.step + self._own_steps()

    @property
    def seed(self) -> int:
        """The run's, which is settled when the first loop asks for it."""
        if not self._loops:
            self._boundary.settle_seed()
        return self._boundary.seed.value

    def epochs(self, until_epoch: int) -> Iterator[int]:
        self._boundary.settle_seed()
        self._claim_loop()
        self._until_epoch = until_epoch
        return self._watched(self._epochs(until_epoch))

    def start(self, course: LoopSpec, epochs: int | None, steps: int | None) -> Iterator[Any]:
        epochs, steps = at_least(0, "epochs", epochs), at_least(0, "steps", steps)
        boundary, identity = self._boundary, {"slices": course.slices, **course.feed.identity}
        if boundary.probe:
            boundary.probe.watched = [course.dataset, boundary.link.task]
        if course.dataset is None and (steps is None or epochs is not None or self._epoch_awaits_batches):
            raise OnwardError("A loop with no data set has no epochs. Use `run.batches(steps=N)` on its own.")
        self._note_length(course, self._until_epoch or epochs, steps)
        if self._epoch_awaits_batches:
            if epochs is not None or steps is not None:
                raise OnwardError(
                    "Inside `run.epochs`, the batches take no epochs= or steps=. To end early, call "
                    "run.finish(); or drop the outer loop and give the length here."
                )
            # Data may differ from epoch to epoch, so it is compared only within the checkpoint's own.
            boundary.resume.require(identity, compare=boundary.is_replaying)
            if self._own_steps():  # which were not the loop's after all
                boundary.journal.renumber_rows(boundary.position.step)
            self._epoch_awaits_batches = False
            return self._watched(self._one_epoch(course))
        self._claim_loop()
        if epochs is None and steps is None:
            raise OnwardError(
                "The loop has no length. Give epochs= or steps=, or put it inside `run.epochs`."
            )
        boundary.resume.require(identity)
        return self._watched(self._all_epochs(course, epochs, steps))

    def hand_out_batch(self, data: Sliced) -> Any:
        rank = self._boundary.group.rank
        self._batch_place = (0, rank), len(data.examples[rank]) if rank < len(data.examples) else 0
        self._seed_code("step", self._boundary.position.step, 0, rank)
        return next(iter(data.batches.values()))

    def hand_out_step(self, count: Callable[[Any], Any] | None, data: Sliced) -> Step:
        boundary = self._boundary
        seeds.set_now(seeds.Moment(boundary.position.step, boundary.position.epoch))
        self._step = Step(boundary.group, self.seed, boundary.position.step, data, count, boundary.tracked)
        if not boundary.link.seeds_around_slices:
            self._step._seed_before()
        return self._step

    def log(self, split: str, values: Mapping[str, Any]) -> None:
        if self._in_step:
            place, weight = self._step._place() if self._step else self._batch_place
            if weight:
                self._boundary.logbook.add(self._boundary.position.step + 1, place, weight, split, values)
        elif not self._boundary.is_replaying:
            self._boundary.logbook.write(self.step, split, values)

    def finish(self) -> None:
        outermost = self._loops[0]() if self._loops else None
        loop_was_left = bool(self._loops) and (outermost is None or outermost.was_left())
        for reference in self._loops[1:]:
            if inner := reference():
                inner.was_left()
        error = sys.exception()
        is_handling = error is not self._handled_before and not isinstance(error, StopIteration | None)
        if self._boundary.was_interrupted or (is_handling and (self._in_step or self._epoch_awaits_batches)):
            if error is None or not self._boundary.was_interrupted:
                raise OnwardError(_HALF_DONE)
            if not self._boundary.is_closed:  # in an `except` or `finally`, where it would hide the cause
                say(_HALF_DONE)
            return
        if loop_was_left:
            self._leave_loops(self._loops)
        self._boundary.require_open()
        if not (self._boundary.is_replaying and self._loops):
            self._boundary.finish(loop_was_left)

    def leave(self) -> None:
        self._leave_loops(self._loops)
        if not self._loops and not self._boundary.is_closed and self._boundary.seed.origin:
            self._boundary.seed.leave_to_script()

    def _note_length(self, course: LoopSpec, epochs: int | None, steps: int | None) -> None:
        """For `onward status`, unless the trainer or an earlier epoch has."""
        run_file = self._boundary.journal.run_file
        if not run_file.length:
            likely = course.feed.likely_last_step(self._boundary.position, epochs, steps)
            run_file.length = {"steps": steps, "epochs": epochs} if likely is None else {"steps": likely}

    def _epochs(self, until_epoch: int) -> Loop:
        boundary = self._boundary
        with self._whole_loop():
            boundary.before_epochs()
            manifest = boundary.resume.manifest
            had_no_batches = bool(manifest and not (manifest.progress.epoch_begun or manifest.progress.ended))
            while boundary.position.epoch < until_epoch:
                boundary.require_open()
                boundary.meet("the next epoch", has_work_ahead=had_no_batches)
                if boundary.ended_for_good:
                    break
                if had_no_batches:
                    self._between_own_epochs()
                boundary.before_epoch()
                self._epoch_awaits_batches = True
                self._optimizer_steps = boundary.tracked.optimizer_steps()
                self._seed_code("epoch start", boundary.position.epoch)
                self._boundary.was_interrupted, self._handled_before = False, sys.exception()
                try:
                    with self._own_loaders():
                        yield boundary.position.epoch
                finally:
                    own_steps, had_no_batches = self._own_steps(), self._epoch_awaits_batches
                    if had_no_batches and not (boundary.position.examples or boundary.tracked.optimizers):
                        own_steps = 1
                    boundary.needs_same_processes |= own_steps > 0
                    self._epoch_awaits_batches = False
                    self._leave_loops(self._loops[1:])
                    del self._loops[1:]
                    boundary.after_epoch(own_steps)

    def _own_steps(self) -> int:
        """The optimizer steps of this epoch, in a run that has had no batch from Onward."""
        boundary = self._boundary
        if not self._epoch_awaits_batches or boundary.position.examples or boundary.is_replaying:
            return 0
        return max((boundary.tracked.optimizer_steps() - self._optimizer_steps).values(), default=0)

    def _between_own_epochs(self) -> None:
        boundary = self._boundary
        if manifest := boundary.resume.manifest:
            boundary.resume.identity = manifest.identity | boundary.resume.identity
        boundary.journal.run_file.length = boundary.journal.run_file.length or {"epochs": self._until_epoch}
        boundary.before_step(is_epoch=True)

    def _own_loaders(self) -> AbstractContextManager[None]:
        """Until an epoch has had batches from Onward. A run of format 1 goes on as it began."""
        boundary, position = self._boundary, self._boundary.position
        if position.examples > position.offset or not boundary.seed.origin:
            return nullcontext()
        tracked = boundary.tracked.objects.values()
        return fresh_loaders(self.seed, position.epoch, tracked, lambda: self._epoch_awaits_batches)

    def _one_epoch(self, course: LoopSpec) -> Loop:
        try:
            yield from self._each_step(course, self._boundary.position.epoch + 1, None)
        finally:
            self._seed_code("epoch end", self._boundary.position.epoch)

    def _all_epochs(self, course: LoopSpec, epochs: int | None, steps: int | None) -> Loop:
        with self._whole_loop():
            yield from self._each_step(course, epochs, steps)

    def _each_step(self, course: LoopSpec, until_epoch: int | None, until_step: int | None) -> Loop:
        boundary = self._boundary
        if isinstance(course.feed, StreamSource):
            boundary.resume.follow(course.feed.cursor)
        with closing(course.feed.steps(boundary.position, until_epoch, until_step)) as upcoming:
            for position, load in upcoming:
                boundary.require_open()
                boundary.meet("the next step", has_work_ahead=True)
                if boundary.ended_for_good:
                    return
                boundary.position = position
                boundary.before_step()
                if boundary.ended_for_good:
                    return
                if (loaded := load()) is None:
                    self._count(Planned(position, [], ends_epoch=True), is_step=False)
                    continue
                planned, data = loaded
                if boundary.probe:
                    boundary.probe.note_batch(data.batches.get(0))
                handed_out = course.hand_out(data)
                self._in_step, self._boundary.was_interrupted, self._handled_before = (
                    True,
                    False,
                    sys.exception(),
                )
                try:
                    yield handed_out
                finally:  # a step that ends in `break` counts too
                    step, self._step, self._in_step = self._step, None, False
                    self._count(planned)
                if step:
                    step._require_whole_passes()

    def _count(self, planned: Planned, is_step: bool = True) -> None:
        boundary = self._boundary
        after = planned.position.after(len(planned.examples)) if is_step else planned.position
        next_up = after.next_epoch() if planned.ends_epoch else after
        boundary.position = after if boundary.epoch_begun else next_up
        if not boundary.is_closed:
            ends_window = self._log_every.is_due(next_up.step, next_up.epoch, next_up.batch_index)
            boundary.logbook.end_step(after.step, ends_window)

    @contextmanager
    def _whole_loop(self) -> Iterator[None]:
        boundary = self._boundary
        boundary.choose_kernels()
        boundary.stops.listen()
        try:
            yield
            boundary.require_open()
            boundary.was_interrupted = False
            boundary.at_end()
        except GeneratorExit:
            # A `break` may come before the step's work, or mean a pause. Only finish() tells of an end.
            if boundary.ended_for_good and not boundary.is_closed:
                boundary.end_after_a_break()
            raise
        finally:
            boundary.stops.stop_listening()
            seeds.set_now(seeds.Moment(boundary.position.step, boundary.position.epoch))
            boundary.seed.leave_to_script()

    def _watched(self, loop: Loop) -> Iterator[Any]:
        handle = LoopIterator(loop, self._boundary)
        self._loops.append(weakref.ref(handle))  # weakly, or it would never be let go of
        return handle

    def _leave_loops(self, loops: list[weakref.ref[LoopIterator]]) -> None:
        for reference in reversed(loops):
            if (loop := reference()) is not None:
                loop.close()

    def _claim_loop(self) -> None:
        self._boundary.require_open()
        if self._loops:
            raise OnwardError(
                "A Run has one training loop, and this is a second. For validation data use a plain "
                "DataLoader. For stages, switch on the epoch inside one `run.epochs` loop, with one "
                "`run.batches` in each epoch, or give each stage a Run and a folder of its own."
            )

    def _seed_code(self, purpose: str, *numbers: int) -> None:
        seeds.set_now(seeds.Moment(self._boundary.position.step, self._boundary.position.epoch))
        seeds.seed_globals(self.seed, purpose, *numbers)
