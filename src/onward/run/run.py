"""`Run`: the user's own loop, made to resume exactly.

A step is a pure function of (tracked state, seed, step number). The `Loops` seed each stretch of the
user's code before it runs, and pass a boundary before they hand out each batch.
"""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Self

from onward import seeds
from onward.checkpoint.checkpointer import SavePolicy
from onward.checkpoint.frozen import LeavingOut
from onward.checkpoint.manifest import MAX_SLICES, MAX_THREADS
from onward.checkpoint.users_code import claim
from onward.data.loading import Collate
from onward.data.plan import Batching, at_least
from onward.distributed.sharded.operators import exact_operators
from onward.distributed.sharded.units import units_of
from onward.distributed.slices import Step
from onward.distributed.wrappers import order_sums, prepare_wrappers, require_unwrapped
from onward.errors import OnwardError, OnwardWarning
from onward.intervals import parse_duration, parse_interval
from onward.metrics.trackers.sidecars import checked_trackers
from onward.run.batch_sources import Slicing
from onward.run.callback import Callback, Callbacks
from onward.run.choosing_sources import DataSpec
from onward.run.context import RunContext
from onward.run.discovery_callback import DiscoveryCallback
from onward.run.importing import require_no_import_under_way
from onward.run.iterator import LoopIterator
from onward.run.kept_weights import load_kept
from onward.run.kernels import KernelCallback
from onward.run.kill_plan import drill_directory, run_name
from onward.run.loop import Loops, LoopSpec
from onward.run.named import NamedObjects
from onward.run.replay_callback import agents
from onward.run.spec import RunSpec, TaskSpec
from onward.run.tracker_callback import TrackerCallback
from onward.run.verification import WitnessCallback
from onward.run.watchdog import WatchdogCallback


class Run:
    """Tracks the given objects in the folder `dir`, and restores them if it holds a checkpoint.

    Any keyword beyond those named is tracked: a module, an optimizer, anything else with `state_dict`
    and `load_state_dict`, a tensor, a random generator, or a `Callback`.
    """

    _task: TaskSpec | None = None
    _trainers_callbacks: Sequence[Callback] = ()
    _is_spawned = False

    def __init__(
        self,
        dir: str | os.PathLike[str],
        *,
        seed: int | None = None,
        save_every: int | str | None = None,
        keep: int = 3,
        log_every: int | str = 1,
        threads: int | None = None,
        time_limit: str | None = None,
        requeue: bool = False,
        deterministic: bool = True,
        accept_changes: bool = False,
        leave_out_frozen: LeavingOut = False,
        trackers: str | Iterable[str] = (),
        **tracked: Any,
    ) -> None:
        require_no_import_under_way()
        if leave_out_frozen not in (False, True, "after_first"):
            raise OnwardError(f'leave_out_frozen is {leave_out_frozen!r}. Give True, False or "after_first".')
        every = None if save_every is None else parse_interval("save_every", save_every, may_be_time=True)
        spec = RunSpec(
            location=dir,
            seed=None if seed is None else seeds.checked_seed(seed),
            saving=SavePolicy(every, at_least(1, "keep", keep) or 1, leave_out_frozen),
            log_every=parse_interval("log_every", log_every),
            threads=_up_to(MAX_THREADS, "threads", threads),
            time_limit=None if time_limit is None else parse_duration("time_limit", time_limit),
            requeue=requeue,
            accept_changes=accept_changes,
            task=self._task,
        )
        for name, value in tracked.items():
            if isinstance(value, list | tuple) and any(isinstance(each, Callback) for each in value):
                raise OnwardError(f"`{name}` is a list of callbacks. Give each under a keyword of its own.")
        trackers, drill = checked_trackers(trackers), drill_directory()
        callbacks = [
            WatchdogCallback(),
            DiscoveryCallback(),
            WitnessCallback(refuses=not drill),
            *([TrackerCallback(trackers)] if trackers and not drill else []),
            *self._trainers_callbacks,
            *(value for value in tracked.values() if isinstance(value, Callback)),
            *([KernelCallback()] if deterministic else []),
            *(agents(drill, run_name(dir)) if drill else []),
        ]
        claim(
            type(self._task.task).__module__ if self._task else sys._getframe(1).f_globals.get("__name__", "")
        )
        self._named = NamedObjects(tracked)
        self._context = RunContext(self, spec, tracked, Callbacks(callbacks))
        self._loops = Loops(self._context, self._named)
        self._dir = self._context.folder.location

    @property
    def dir(self) -> str:
        """The run folder, for files of your own. Under `onward drill` it is a scratch folder."""
        return self._dir

    @property
    def state(self) -> dict[Any, Any]:
        """A tracked dict for the user's own values: meters, best scores, counters."""
        self._require_main_process("state")
        return self._context.tracked.state

    @property
    def tracked(self) -> Mapping[str, Any]:
        """The tracked objects by name, for a callback. A task's are "model", "optimizer" and so on."""
        self._require_main_process("tracked")
        return MappingProxyType(self._context.tracked.objects)

    @property
    def step(self) -> int:
        """How many steps have been finished."""
        return seeds.now().step if self._is_in_worker else self._loops.step

    @property
    def batch_index(self) -> int:
        """How many steps of this epoch have been finished."""
        self._require_main_process("batch_index")
        return self._context.state.position.batch_index

    @property
    def epoch(self) -> int:
        """How many epochs have been finished."""
        return seeds.now().epoch if self._is_in_worker else self._context.state.position.epoch

    def epochs(self, count: int) -> LoopIterator[int]:
        """The numbers of the epochs still to do, from 0. In each, use `batches`, `steps` or a loader."""
        self._loops.prepare()
        order_sums(self._context.group, self._context.tracked.parameters())
        return self._loops.epochs(at_least(0, "The number of epochs", count) or 0)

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
        epoch_size: int | None = None,
        accumulate: int | None = None,
    ) -> LoopIterator[Any]:
        """The batches still to do of a data set or a `DataLoader`, one a step. With none, the steps' numbers.

        On several processes, each gets its share of a data set's batch, or its own loader's batch. With
        `accumulate`, each step is a list of that many of a loader's batches.
        """
        self._loops.prepare()
        context, group = self._context, self._context.group
        if not context.checkpointer.needs_same_processes:
            prepare_wrappers(group, context.tracked.parameters())
        context.checkpointer.needs_same_processes = True
        batching = Batching(batch_size, max_tokens, shuffle, drop_last, weights, lengths, epoch_size)
        data = DataSpec(dataset, batching, collate, workers, accumulate)
        source = data.source(context, Slicing(group, group.size, True))
        return self._loops.start(LoopSpec(data, source, 1, self._loops.hand_out_batch), epochs, steps)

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
        epoch_size: int | None = None,
    ) -> LoopIterator[Step]:
        """Like `batches`, with each batch cut into slices whose gradients are averaged in a fixed order.

        A slice weighs as much as its examples, or as `count(slice)`.
        """
        self._loops.prepare()
        context, checkpointer, group = self._context, self._context.checkpointer, self._context.group
        slices = _up_to(MAX_SLICES, "slices", slices) or checkpointer.restorer.earlier("slices", group.size)
        units = self._task.units if self._task else units_of(context.tracked.modules.values())
        require_unwrapped(group, context.tracked.parameters(), units)
        if units and not context.is_sharded:
            context.held.enter_context(exact_operators())
        context.is_sharded = group.deals_in_rounds = bool(units)
        if slices < group.size:
            warnings.warn(
                f"{group.size - slices} of {group.size} processes are idle, since slices is {slices}. "
                f"Use fewer, or set slices={group.size}, which changes the result of a run that has begun.",
                OnwardWarning,
                stacklevel=2,
            )
        batching = Batching(batch_size, max_tokens, shuffle, drop_last, weights, lengths, epoch_size)
        data = DataSpec(dataset, batching, collate, workers)
        source = data.source(context, Slicing(group, slices, bool(units)))
        hand_out = partial(self._loops.hand_out_step, count, units)
        return self._loops.start(LoopSpec(data, source, slices, hand_out), epochs, steps)

    def log(self, split: str = "train", **values: Any) -> None:
        """Add to metrics.jsonl. Training values logged inside steps are averaged over `log_every`."""
        self._require_open()
        if not isinstance(split, str):
            raise OnwardError("run.log() takes values by name: run.log(loss=loss), or run.log(**values).")
        self._loops.log(split, values)

    def keep(self, name: str) -> None:
        """Hold the weights as they are now under `name`, in the next checkpoint, until it is given again."""
        self._require_open()
        self._loops.keep(name)

    def load(self, name: str = "best") -> None:
        """Put the weights that were kept under `name` into the tracked modules."""
        self._require_main_process("load")
        load_kept(self._context, name)

    def track(self, **objects: Any) -> None:
        """Track these from the next loop on, beside or in the place of those of the same names."""
        self._require_open()
        self._loops.require_no_loop("run.track() belongs between two loops")
        if any(isinstance(value, Callback) for value in objects.values()):
            raise OnwardError("A callback cannot join a run later. Give it to Run(...).")
        self._named.add(objects)

    def ignore(self, *names: str) -> None:
        """Leave variables or attributes out of the found state, by the names that messages give them."""
        if wrong := [name for name in names if not isinstance(name, str)]:
            raise OnwardError(
                f'run.ignore() takes names, as in run.ignore("cache"), not a {type(wrong[0]).__name__}.'
            )
        self._context.tracked.found.ignored += names

    def finish(self) -> None:
        """End the loop for good. Call it once the step's work is done: a `break` may follow."""
        self._loops.finish()

    def close(self) -> None:
        """Wait for any save that is under way, and release the folder."""
        try:
            self._loops.leave()
            self._loops.exit.raise_put_off()
        finally:
            self._context.close()

    def __getstate__(self) -> dict[str, Any]:
        """For a data set that reads `run.step` or `run.epoch` in a spawned loader worker."""
        return {"_dir": self._dir, "_is_spawned": True}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception):
            self._context.note_failure(error)
        self.close()

    @property
    def _is_in_worker(self) -> bool:
        return self._is_spawned or self._context.is_forked

    def _require_open(self) -> None:
        if self._is_spawned:
            raise OnwardError(
                "A loader worker cannot log or keep. Put the value in the batch, and log it in the loop."
            )
        self._loops.require_open()

    def _require_main_process(self, name: str) -> None:
        if self._is_in_worker:
            raise OnwardError(
                f"A loader worker has only an old copy of run.{name}. In a data set or collate, use "
                "onward.now(), or what you set on the data set at the top of each epoch."
            )


class TaskRun(Run):
    """The run of a task, which shows its parts to the trainer. The trainer's callbacks precede the user's."""

    def __init__(self, task: TaskSpec, callbacks: Sequence[Callback], dir: str, /, **options: Any) -> None:
        self._task, self._trainers_callbacks = task, callbacks
        super().__init__(dir, **options)
        self.context = self._context


def _up_to(most: int, name: str, value: int | None) -> int | None:
    if (value := at_least(1, name, value)) and value > most:
        raise OnwardError(f"{name} is {value}, and can be {most} at most.")
    return value
