"""The loops that a `Run` hands out: what is seeded, and when the boundary is passed."""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from onward import seeds
from onward.data.plan import Planned, at_least
from onward.errors import OnwardError
from onward.loop.boundary import Boundary
from onward.loop.feed import Feed
from onward.loop.handle import Handle, Loop
from onward.loop.intervals import Interval
from onward.loop.stream_feed import StreamFeed
from onward.parallel.slices import Sliced, Step


@dataclass
class Course:
    """One call of `batches` or `steps`."""

    dataset: Any
    feed: Feed
    slices: int
    hand_out: Callable[[Sliced], Any]


class Loops:
    def __init__(self, boundary: Boundary, seed: int, log_every: Interval) -> None:
        self._boundary = boundary
        self._seed = seed
        self._log_every = log_every
        self._loops: list[weakref.ref[Handle]] = []  # the outermost first
        self._until_epoch: int | None = None
        self._epoch_awaits_batches = False
        self._step: Step | None = None
        self._in_step = False
        self._batch_place = (0, 0), 1.0
        self._seed_code("start")

    def epochs(self, until_epoch: int) -> Iterator[int]:
        self._claim_loop()
        self._until_epoch = until_epoch
        return self._watched(self._epochs(until_epoch))

    def start(self, course: Course, epochs: int | None, steps: int | None) -> Iterator[Any]:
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
        self._step = Step(boundary.group, self._seed, boundary.position.step, data, count, boundary.tracked)
        if not boundary.link.seeds_around_slices:
            self._step._seed_before()
        return self._step

    def log(self, split: str, values: Mapping[str, Any]) -> None:
        if self._in_step:
            place, weight = self._step._place() if self._step else self._batch_place
            if weight:
                self._boundary.logbook.add(self._boundary.position.step + 1, place, weight, split, values)
        elif not self._boundary.is_replaying:
            self._boundary.logbook.write(self._boundary.position.step, split, values)

    def finish(self) -> None:
        outermost = self._loops[0]() if self._loops else None
        loop_was_left = bool(self._loops) and (outermost is None or outermost.was_left)
        if loop_was_left and sys.exception() is not None:  # in a `finally`, on the way out of a failure
            return
        if loop_was_left:
            self._leave_loops(self._loops)
        self._boundary.require_open()
        if not (self._boundary.is_replaying and self._loops):
            self._boundary.finish(loop_was_left)

    def leave(self) -> None:
        self._leave_loops(self._loops)

    def _note_length(self, course: Course, epochs: int | None, steps: int | None) -> None:
        """For `onward status`, unless the trainer or an earlier epoch has."""
        run_file = self._boundary.journal.run_file
        if not run_file.length:
            likely = course.feed.likely_last_step(self._boundary.position, epochs, steps)
            run_file.length = {"steps": steps, "epochs": epochs} if likely is None else {"steps": likely}

    def _epochs(self, until_epoch: int) -> Loop:
        boundary = self._boundary
        with self._whole_loop():
            boundary.before_epochs()
            while boundary.position.epoch < until_epoch:
                boundary.require_open()
                boundary.meet("the next epoch")
                if boundary.ended_for_good:
                    break
                boundary.before_epoch()
                self._epoch_awaits_batches = True
                self._seed_code("epoch start", boundary.position.epoch)
                try:
                    yield boundary.position.epoch
                finally:
                    self._epoch_awaits_batches = False
                    self._leave_loops(self._loops[1:])
                    del self._loops[1:]
                    boundary.after_epoch()

    def _one_epoch(self, course: Course) -> Loop:
        try:
            yield from self._each_step(course, self._boundary.position.epoch + 1, None)
        finally:
            self._seed_code("epoch end", self._boundary.position.epoch)

    def _all_epochs(self, course: Course, epochs: int | None, steps: int | None) -> Loop:
        with self._whole_loop():
            yield from self._each_step(course, epochs, steps)

    def _each_step(self, course: Course, until_epoch: int | None, until_step: int | None) -> Loop:
        boundary = self._boundary
        if isinstance(course.feed, StreamFeed):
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
                self._in_step = True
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
        boundary.stops.listen()
        try:
            yield
            boundary.require_open()
            boundary.at_end()
        except GeneratorExit:
            # A `break` and an exception look alike from here. Only finish() tells that all is well.
            if boundary.ended_for_good and not boundary.is_closed:
                boundary.end_after_a_break()
            raise
        finally:
            boundary.stops.stop_listening()
            self._seed_code("end")

    def _watched(self, loop: Loop) -> Iterator[Any]:
        handle = Handle(loop, self._boundary)
        self._loops.append(weakref.ref(handle))  # weakly, or it would never be let go of
        return handle

    def _leave_loops(self, loops: list[weakref.ref[Handle]]) -> None:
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
        seeds.seed_globals(self._seed, purpose, *numbers)
