"""`Run`: the user's own loop, made to resume exactly.

A step is a pure function of (tracked state, seed, step number). `Run` seeds each stretch of the user's
code before it runs, and passes through the `Boundary` before it hands out each batch.
"""

import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from onward import seeds
from onward.data.loading import Collate
from onward.data.plan import Batching, Planned, at_least
from onward.errors import OnwardError
from onward.loop.boundary import Boundary, Options
from onward.loop.feed import Feed
from onward.loop.intervals import parse_duration, parse_interval
from onward.parallel.slices import Step
from onward.store.manifest import MAX_SLICES, MAX_THREADS

Loop = Generator[Any, None, None]
HandOut = Callable[[Planned, dict[int, Any]], Any]


@dataclass
class TrainerLink:
    """The little that the trainer needs beyond the public interface."""

    identity: Mapping[str, Any] = field(default_factory=dict)
    seconds_spent: float = 0.0
    between_steps: Callable[[], None] = lambda: None
    """Runs at each boundary, after any restore and before any save."""
    task: object = None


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
        accept_changes: bool = False,
        leave_out_frozen: bool = False,
        _link: TrainerLink | None = None,
        **tracked: Any,
    ) -> None:
        self._seed = seeds.current_seed() if seed is None else seeds.checked_seed(seed)
        self._link = _link or TrainerLink()
        self._log_every = parse_interval("log_every", log_every)
        limit = None if time_limit is None else parse_duration("time_limit", time_limit)
        options = Options(
            save_every=parse_interval("save_every", save_every, may_be_time=True),
            keep=at_least(1, "keep", keep) or 1,
            threads=_up_to(MAX_THREADS, "threads", threads),
            seconds_left=None if limit is None else limit - self._link.seconds_spent,
            accept_changes=accept_changes,
            leave_out_frozen=leave_out_frozen,
            identity={"seed": self._seed, **self._link.identity},
        )
        self._boundary = Boundary(dir, tracked, options)
        self._loops: list[weakref.ref[Loop]] = []  # the outermost first
        self._epoch_awaits_batches = False
        self._step: Step | None = None
        self._in_step = False
        self._seed_code("start")

    @property
    def state(self) -> dict[Any, Any]:
        """A tracked dict for the user's own values: meters, best scores, counters."""
        return self._boundary.tracked.state

    @property
    def step(self) -> int:
        """How many steps have been finished."""
        return self._boundary.position.step

    @property
    def batch_index(self) -> int:
        """How many steps of this epoch have been finished."""
        return self._boundary.position.batch_index

    @property
    def epoch(self) -> int:
        """How many epochs have been finished."""
        return self._boundary.position.epoch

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
        """The batches still to do, one a step. With no data set, the numbers of the steps."""
        batching = Batching(batch_size, max_tokens, shuffle, drop_last, weights, lengths)
        feed = Feed(dataset, batching, self._seed, 1, collate, workers)
        return self._start(feed, epochs, steps, self._hand_out_batch)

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
        slices = _up_to(MAX_SLICES, "slices", slices) or self._boundary.resume.earlier("slices", 1)
        batching = Batching(batch_size, max_tokens, shuffle, drop_last, weights, lengths)
        feed = Feed(dataset, batching, self._seed, slices, collate, workers)

        def hand_out(planned: Planned, batches: dict[int, Any]) -> Step:
            self._step = Step(
                self._seed, self.step, feed.cut(planned), batches, count, self._boundary.tracked
            )
            self._seed_code("before slices", self.step)
            return self._step

        return self._start(feed, epochs, steps, hand_out)

    def log(self, split: str = "train", **values: Any) -> None:
        """Add to metrics.jsonl. Training values logged inside steps are averaged over `log_every`."""
        self._require_open()
        if not isinstance(split, str):
            raise OnwardError("run.log() takes values by name: run.log(loss=loss), or run.log(**values).")
        if self._in_step:
            place, weight = self._step._place() if self._step else ((0, 0), 1.0)
            if weight:
                self._boundary.journal.add(self.step + 1, place, weight, split, values)
        elif not self._boundary.is_replaying:
            self._boundary.journal.write(self.step, split, values)

    def keep(self, name: str) -> None:
        """Save at the next boundary, and hold that checkpoint under `name` until it is given again."""
        self._require_open()
        self._boundary.keep(name)

    def finish(self) -> None:
        """End the run for good. Call it once the step's work is done: a `break` may follow."""
        loop_was_left = bool(self._loops) and self._loops[0]() is None
        if loop_was_left and sys.exception() is not None:  # in a `finally`, on the way out of a failure
            return
        self._require_open()
        if not (self._boundary.is_replaying and self._loops):
            self._boundary.finish(loop_was_left)

    def close(self) -> None:
        """Wait for any save that is under way, and release the folder."""
        try:
            self._leave_loops(self._loops)
        finally:
            self._boundary.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception):
            self._boundary.note_failure(error)
        self.close()

    def _start(self, feed: Feed, epochs: int | None, steps: int | None, hand_out: HandOut) -> Iterator[Any]:
        epochs, steps = at_least(0, "epochs", epochs), at_least(0, "steps", steps)
        boundary = self._boundary
        if boundary.probe:
            boundary.probe.watched = [feed.dataset, self._link.task]
        if not feed.has_data and (steps is None or epochs is not None or self._epoch_awaits_batches):
            raise OnwardError("A loop with no data set has no epochs. Use `run.batches(steps=N)` on its own.")
        if self._epoch_awaits_batches:
            if epochs is not None or steps is not None:
                raise OnwardError(
                    "Inside `run.epochs`, the batches take no epochs= or steps=. To end early, call "
                    "run.finish(); or drop the outer loop and give the length here."
                )
            # Data may differ from epoch to epoch, so it is compared only within the checkpoint's own.
            boundary.resume.require(feed.identity, compare=boundary.is_replaying)
            self._epoch_awaits_batches = False
            return self._watched(self._one_epoch(feed, hand_out))
        self._claim_loop()
        if epochs is None and steps is None:
            raise OnwardError(
                "The loop has no length. Give epochs= or steps=, or put it inside `run.epochs`."
            )
        boundary.resume.require(feed.identity)
        return self._watched(self._all_epochs(feed, epochs, steps, hand_out))

    def _epochs(self, until_epoch: int) -> Loop:
        boundary = self._boundary
        with self._whole_loop():
            boundary.before_epochs()
            while not boundary.ended_for_good and self.epoch < until_epoch:
                boundary.epoch_begun = self._epoch_awaits_batches = True
                self._seed_code("epoch start", self.epoch)
                try:
                    yield self.epoch
                finally:
                    self._epoch_awaits_batches = False
                    self._leave_loops(self._loops[1:])
                    del self._loops[1:]
                    boundary.after_epoch()

    def _one_epoch(self, feed: Feed, hand_out: HandOut) -> Loop:
        try:
            yield from self._each_step(feed, self.epoch + 1, None, hand_out)
        finally:
            self._seed_code("epoch end", self.epoch)

    def _all_epochs(self, feed: Feed, epochs: int | None, steps: int | None, hand_out: HandOut) -> Loop:
        with self._whole_loop():
            yield from self._each_step(feed, epochs, steps, hand_out)

    def _each_step(
        self, feed: Feed, until_epoch: int | None, until_step: int | None, hand_out: HandOut
    ) -> Loop:
        boundary = self._boundary
        with feed.steps(boundary.position, until_epoch, until_step) as (plan, loaded):
            for planned in plan:
                if boundary.ended_for_good:
                    return
                self._require_open()
                boundary.position = planned.position
                boundary.before_step(self._link.between_steps)
                # Loaded only now, since the data set may read or change tracked state.
                batches = next(loaded)
                if boundary.probe:
                    boundary.probe.note_batch(batches.get(0))
                handed_out = hand_out(planned, batches)
                self._in_step = True
                try:
                    yield handed_out
                finally:  # a step that ends in `break` counts too
                    step, self._step, self._in_step = self._step, None, False
                    self._count(planned)
                if step:
                    step._require_whole_passes()

    def _hand_out_batch(self, _planned: Planned, batches: dict[int, Any]) -> Any:
        self._seed_code("step", self.step, 0, 0)
        return batches[0]

    def _count(self, planned: Planned) -> None:
        boundary = self._boundary
        after = planned.position.after(len(planned.examples))
        next_up = after.next_epoch() if planned.ends_epoch else after
        boundary.position = after if boundary.epoch_begun else next_up
        if not boundary.is_closed:
            ends_window = self._log_every.is_due(next_up.step, next_up.epoch, next_up.batch_index)
            boundary.journal.end_step(after.step, ends_window)

    @contextmanager
    def _whole_loop(self) -> Iterator[None]:
        boundary = self._boundary
        boundary.stops.listen()
        try:
            yield
            self._require_open()
            boundary.at_end(self._link.between_steps)
        except GeneratorExit:
            # A `break` and an exception look alike from here. Only finish() tells that all is well.
            if boundary.ended_for_good and not boundary.is_closed:
                boundary.at_end(self._link.between_steps)
            raise
        finally:
            boundary.stops.stop_listening()
            self._seed_code("end")

    def _watched(self, loop: Loop) -> Loop:
        # Weakly, because a `break` is seen only when the last reference to the loop goes.
        self._loops.append(weakref.ref(loop))
        return loop

    def _leave_loops(self, loops: list[weakref.ref[Loop]]) -> None:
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

    def _require_open(self) -> None:
        if self._boundary.is_closed:
            raise OnwardError(f"This Run on {self._boundary.folder} is closed. Make a new one to go on.")

    def _seed_code(self, purpose: str, *numbers: int) -> None:
        seeds.set_now(seeds.Moment(self.step, self.epoch))
        seeds.seed_globals(self._seed, purpose, *numbers)


def _up_to(most: int, name: str, value: int | None) -> int | None:
    if (value := at_least(1, name, value)) and value > most:
        raise OnwardError(f"{name} is {value}, and can be {most} at most.")
    return value
