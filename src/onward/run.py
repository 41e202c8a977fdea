"""`Run`: the user's own loop, made to resume exactly.

A step is a pure function of (tracked state, seed, step number). `Run` seeds each stretch of the user's
code before it runs, and passes through the `Boundary` before it hands out each batch.
"""

import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

from onward import seeds
from onward.data.loading import Collate, Loader
from onward.data.plan import Batching, Plan, Planned, at_least
from onward.data.streams import is_stream
from onward.errors import OnwardError, OnwardWarning
from onward.loop.boundary import Boundary
from onward.loop.feed import Feed, IndexedFeed, NoFeed, Slicing
from onward.loop.handle import Handle, Loop
from onward.loop.intervals import parse_duration, parse_interval
from onward.loop.options import Options, TrainerLink
from onward.loop.stream_feed import StreamFeed
from onward.parallel.slices import Sliced, Step
from onward.parallel.wrappers import prepare_wrappers, require_unwrapped
from onward.store.manifest import MAX_SLICES, MAX_THREADS


@dataclass
class _Course:
    """One call of `batches` or `steps`."""

    dataset: Any
    feed: Feed
    slices: int
    hand_out: Callable[[Sliced], Any]


class Run:
    """Tracks the given objects in the folder `dir`, and restores them if it holds a checkpoint.

    Any keyword beyond those named is tracked: a module, an optimizer, anything else with `state_dict`
    and `load_state_dict`, a tensor, or a random generator.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str],
        *,
        seed: int | None = None,
        save_every: int | str = "10min",
        keep: int = 3,
        log_every: int | str = 1,
        threads: int | None = None,
        time_limit: str | None = None,
        requeue: bool = False,
        accept_changes: bool = False,
        leave_out_frozen: bool = False,
        _link: TrainerLink | None = None,
        **tracked: Any,
    ) -> None:
        self._seed = seeds.default_seed() if seed is None else seeds.checked_seed(seed)
        self._link = _link or TrainerLink()
        self._log_every = parse_interval("log_every", log_every)
        options = Options(
            seed=self._seed,
            save_every=parse_interval("save_every", save_every, may_be_time=True),
            keep=at_least(1, "keep", keep) or 1,
            threads=_up_to(MAX_THREADS, "threads", threads),
            time_limit=None if time_limit is None else parse_duration("time_limit", time_limit),
            requeue=requeue,
            accept_changes=accept_changes,
            leave_out_frozen=leave_out_frozen,
        )
        self._boundary = Boundary(dir, tracked, options, self._link)
        self._loops: list[weakref.ref[Handle]] = []  # the outermost first
        self._epoch_awaits_batches = False
        self._step: Step | None = None
        self._in_step = False
        self._batch_place = (0, 0), 1.0
        self._seed_code("start")

    @property
    def dir(self) -> str:
        """The run folder, for files of your own. Under `onward drill` it is a scratch folder."""
        return self._boundary.folder.location

    @property
    def state(self) -> dict[Any, Any]:
        """A tracked dict for the user's own values: meters, best scores, counters."""
        self._require_main_process("state")
        return self._boundary.tracked.state

    @property
    def step(self) -> int:
        """How many steps have been finished."""
        return seeds.now().step if self._boundary.is_forked else self._boundary.position.step

    @property
    def batch_index(self) -> int:
        """How many steps of this epoch have been finished."""
        self._require_main_process("batch_index")
        return self._boundary.position.batch_index

    @property
    def epoch(self) -> int:
        """How many epochs have been finished."""
        return seeds.now().epoch if self._boundary.is_forked else self._boundary.position.epoch

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs still to do, from 0. Use `batches` or `steps` once in each."""
        until_epoch = at_least(0, "The number of epochs", count) or 0
        self._claim_loop()
        return self._watched(self._epochs(until_epoch))

    def batches(
        self,
        dataset: Any = None,
        batch_size: int | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        workers: int = 0,
        collate: Collate | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        weights: Any = None,
        lengths: Any = None,
        max_tokens: int | None = None,
    ) -> Iterator[Any]:
        """The batches still to do, one a step. With no data set, the numbers of the steps.

        On several processes, each gets its share of the batch, for DistributedDataParallel or FSDP.
        """
        boundary, group = self._boundary, self._boundary.group
        if not boundary.needs_same_processes:
            prepare_wrappers(group, boundary.tracked.parameters())
        boundary.needs_same_processes = True
        batching = Batching(batch_size, max_tokens, shuffle, drop_last, weights, lengths)
        feed = self._feed(dataset, batching, Slicing(group, group.size, True), collate, workers)
        return self._start(_Course(dataset, feed, 1, self._hand_out_batch), epochs, steps)

    def steps(
        self,
        dataset: Any = None,
        batch_size: int | None = None,
        *,
        slices: int | None = None,
        count: Callable[[Any], Any] | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        workers: int = 0,
        collate: Collate | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        weights: Any = None,
        lengths: Any = None,
        max_tokens: int | None = None,
    ) -> Iterator[Step]:
        """Like `batches`, with each batch cut into slices whose gradients are averaged in a fixed order.

        A slice weighs as much as its examples, or as `count(slice)`.
        """
        boundary, group, is_sharded = self._boundary, self._boundary.group, self._link.is_sharded
        slices = _up_to(MAX_SLICES, "slices", slices) or boundary.resume.earlier("slices", group.size)
        if not is_sharded:
            require_unwrapped(group, boundary.tracked.parameters())
        boundary.needs_same_processes |= is_sharded
        if slices < group.size:
            warnings.warn(
                f"{group.size - slices} of {group.size} processes are idle, since slices is {slices}. "
                f"Use fewer, or set slices={group.size}, which changes the result of a run that has begun.",
                OnwardWarning,
                stacklevel=2,
            )

        def hand_out(data: Sliced) -> Step:
            self._step = Step(group, self._seed, self.step, data, count, boundary.tracked)
            self._seed_code("before slices", self.step)
            return self._step

        batching = Batching(batch_size, max_tokens, shuffle, drop_last, weights, lengths)
        feed = self._feed(dataset, batching, Slicing(group, slices, is_sharded), collate, workers)
        return self._start(_Course(dataset, feed, slices, hand_out), epochs, steps)

    def log(self, split: str = "train", **values: Any) -> None:
        """Add to metrics.jsonl. Training values logged inside steps are averaged over `log_every`."""
        self._require_open()
        if not isinstance(split, str):
            raise OnwardError("run.log() takes values by name: run.log(loss=loss), or run.log(**values).")
        if self._in_step:
            place, weight = self._step._place() if self._step else self._batch_place
            if weight:
                self._boundary.logbook.add(self.step + 1, place, weight, split, values)
        elif not self._boundary.is_replaying:
            self._boundary.logbook.write(self.step, split, values)

    def keep(self, name: str) -> None:
        """Save at the next boundary, and hold that checkpoint under `name` until it is given again."""
        self._require_open()
        self._boundary.keep(name)

    def finish(self) -> None:
        """End the run for good. Call it once the step's work is done: a `break` may follow."""
        outermost = self._loops[0]() if self._loops else None
        loop_was_left = bool(self._loops) and (outermost is None or outermost.was_left)
        if loop_was_left and sys.exception() is not None:  # in a `finally`, on the way out of a failure
            return
        if loop_was_left:
            self._leave_loops(self._loops)
        self._require_open()
        if not (self._boundary.is_replaying and self._loops):
            self._boundary.finish(loop_was_left)

    def close(self) -> None:
        """Wait for any save that is under way, and release the folder."""
        try:
            self._leave_loops(self._loops)
            self._boundary.raise_put_off()
        finally:
            self._boundary.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception):
            self._boundary.note_failure(error)
        self.close()

    def _feed(
        self, dataset: Any, batching: Batching, slicing: Slicing, collate: Collate | None, workers: int
    ) -> Feed:
        if dataset is None:
            return NoFeed(slicing)
        if is_stream(dataset):
            return StreamFeed(dataset, batching, self._seed, slicing, collate, workers)
        workers = at_least(0, "workers", workers) or 0
        loader = Loader(dataset, collate, self._seed, workers, self._boundary.tracked.generator_marks)
        return IndexedFeed(Plan(dataset, batching, self._seed), loader, slicing)

    def _start(self, course: _Course, epochs: int | None, steps: int | None) -> Iterator[Any]:
        epochs, steps = at_least(0, "epochs", epochs), at_least(0, "steps", steps)
        boundary, identity = self._boundary, {"slices": course.slices, **course.feed.identity}
        if boundary.probe:
            boundary.probe.watched = [course.dataset, self._link.task]
        if course.dataset is None and (steps is None or epochs is not None or self._epoch_awaits_batches):
            raise OnwardError("A loop with no data set has no epochs. Use `run.batches(steps=N)` on its own.")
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

    def _epochs(self, until_epoch: int) -> Loop:
        boundary = self._boundary
        with self._whole_loop():
            boundary.before_epochs()
            while self.epoch < until_epoch:
                self._require_open()
                boundary.meet("the next epoch")
                if boundary.ended_for_good:
                    break
                boundary.before_epoch()
                self._epoch_awaits_batches = True
                self._seed_code("epoch start", self.epoch)
                try:
                    yield self.epoch
                finally:
                    self._epoch_awaits_batches = False
                    self._leave_loops(self._loops[1:])
                    del self._loops[1:]
                    boundary.after_epoch()

    def _one_epoch(self, course: _Course) -> Loop:
        try:
            yield from self._each_step(course, self.epoch + 1, None)
        finally:
            self._seed_code("epoch end", self.epoch)

    def _all_epochs(self, course: _Course, epochs: int | None, steps: int | None) -> Loop:
        with self._whole_loop():
            yield from self._each_step(course, epochs, steps)

    def _each_step(self, course: _Course, until_epoch: int | None, until_step: int | None) -> Loop:
        boundary = self._boundary
        if isinstance(course.feed, StreamFeed):
            boundary.resume.follow(course.feed.cursor)
        with closing(course.feed.steps(boundary.position, until_epoch, until_step)) as upcoming:
            for position, load in upcoming:
                self._require_open()
                boundary.meet("the next step", has_work_ahead=True)
                if boundary.ended_for_good:
                    return
                boundary.position = position
                boundary.before_step()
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

    def _hand_out_batch(self, data: Sliced) -> Any:
        rank = self._boundary.group.rank
        self._batch_place = (0, rank), len(data.examples[rank]) if rank < len(data.examples) else 0
        self._seed_code("step", self.step, 0, rank)
        return next(iter(data.batches.values()))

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
            self._require_open()
            boundary.at_end()
        except GeneratorExit:
            # A `break` and an exception look alike from here. Only finish() tells that all is well.
            if boundary.ended_for_good and not boundary.is_closed:
                boundary.at_end()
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
        self._require_open()
        if self._loops:
            raise OnwardError(
                "A Run has one training loop, and this is a second. For validation data use a plain "
                "DataLoader. For stages, switch on the epoch inside one `run.epochs` loop, with one "
                "`run.batches` in each epoch, or give each stage a Run and a folder of its own."
            )

    def _require_main_process(self, name: str) -> None:
        if self._boundary.is_forked:
            raise OnwardError(
                f"A loader worker has only an old copy of run.{name}. In a data set or collate, use "
                "onward.now(), or what you set on the data set at the top of each epoch."
            )

    def _require_open(self) -> None:
        self._boundary.raise_put_off()
        if self._boundary.is_closed:
            raise OnwardError(f"This Run on {self._boundary.folder} is closed. Make a new one to go on.")

    def _seed_code(self, purpose: str, *numbers: int) -> None:
        seeds.set_now(seeds.Moment(self.step, self.epoch))
        seeds.seed_globals(self._seed, purpose, *numbers)


def _up_to(most: int, name: str, value: int | None) -> int | None:
    if (value := at_least(1, name, value)) and value > most:
        raise OnwardError(f"{name} is {value}, and can be {most} at most.")
    return value
