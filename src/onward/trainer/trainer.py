"""The trainer: one loop over `Run.steps`. Bad input is refused before the run folder is made."""

import os
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from typing import Any

from onward import seeds
from onward.checkpoint.weights import EMA
from onward.data.plan import fingerprint
from onward.distributed.launch import join
from onward.distributed.sharded.units import units_of
from onward.distributed.slices import Step
from onward.errors import OnwardError
from onward.intervals import Moments
from onward.metrics.progress import mute, say
from onward.metrics.window import Latest
from onward.run.callback import Callback, LoopCallback
from onward.run.importing import require_no_import_under_way
from onward.run.run import TaskRun
from onward.run.seeding import RunSeed
from onward.run.spec import TaskSpec
from onward.script_seeds import ScriptSeed, note_generators, script_seed
from onward.trainer.callbacks.averaging import AveragingCallback
from onward.trainer.callbacks.best import BestTracker
from onward.trainer.callbacks.changes import ChangesCallback
from onward.trainer.callbacks.reporting import FilesCallback, ProgressCallback, TimingCallback
from onward.trainer.callbacks.sampling import SamplingCallback
from onward.trainer.callbacks.validation import (
    EarlyStoppingCallback,
    MilestoneCallback,
    ValidationCallback,
)
from onward.trainer.conclusion import Result, conclude, whole_best
from onward.trainer.config.train_config import TrainConfig, config_from_name, config_from_task
from onward.trainer.config.trees import nested
from onward.trainer.memory import keeping_freed_memory
from onward.trainer.optim.update import Update
from onward.trainer.task import Task
from onward.trainer.train_state import TOKENS, TrainState, newest_manifest
from onward.trainer.unused import require_effect_in_training
from onward.trainer.warm_start.carrying import Carried


def train(what: Task | str | os.PathLike[str], /, *, accept_changes: bool = False, **settings: Any) -> Result:
    """Start or resume a task, or anything that `onward train` takes. Settings are as in a config."""
    require_no_import_under_way()
    began, group = time.monotonic(), join()
    if not isinstance(what, Task | str | os.PathLike):
        raise OnwardError(f"train() takes an instance of onward.Task, or a name, not {what!r}.")
    script = group.share("the start", script_seed())[0]
    seed = RunSeed.choose(None, script, None)
    try:
        train_config = _train_config(what, settings)
        asked = train_config.settings.seed if "seed" in train_config.settings.model_fields_set else None
        stored = group.on_rank_zero("the start", lambda: newest_manifest(train_config.settings.dir))
        seed = RunSeed.choose(asked, script, stored)
        seed.remake_splits(script)
        if seed.value != train_config.settings.seed:
            train_config = _train_config(what, settings | {"seed": seed.value})
        return Trainer(train_config, script).train(accept_changes, began)
    finally:
        seed.leave_to_script() if seed.origin else note_generators()


def _train_config(what: Task | str | os.PathLike[str], settings: dict[str, Any]) -> TrainConfig:
    if isinstance(what, Task):
        return config_from_task(what, settings)
    return config_from_name(os.fspath(what), nested(settings))


class Trainer:
    """Trains a task. The loop only computes steps, and all else is in `callbacks`."""

    def __init__(
        self, train_config: TrainConfig, script: ScriptSeed | None = None, is_replay: bool = False
    ) -> None:
        """A replay has the settings of the original run, which were accepted when that ran."""
        train_config.require_secrets()
        self._script = script or ScriptSeed(train_config.settings.seed)
        self._train_config = train_config
        self._settings = settings = train_config.settings
        group = join()
        mute(not group.is_rank_zero)
        self.parts = parts = TrainState(group, train_config)
        self.collate = parts.phases.around(parts.objective.collate)
        self._best_tracker = best_tracker = BestTracker(settings)
        self._update = update = Update(group, parts.objective, parts.optimizer_groups, settings)
        validation = ValidationCallback(group, parts, settings, best_tracker, update)
        if not is_replay:
            check = partial(require_effect_in_training, train_config, parts, validation.is_wanted)
            group.on_rank_zero("the settings", check)
        sampling = SamplingCallback(parts, settings)
        self._carried = Carried(parts, settings, update.scaler)
        patience, milestones = settings.eval.patience, settings.checkpoint.milestones
        kept_at = Moments.of(None, milestones) if isinstance(milestones, list) else Moments.of(milestones)
        in_order = [
            update,
            AveragingCallback(parts.average, lambda: update.outcome.has_moved) if parts.average else None,
            ProgressCallback(),
            ChangesCallback(parts),
            validation,
            None if patience is None else EarlyStoppingCallback(best_tracker, patience),
            sampling if sampling.is_wanted else None,
            MilestoneCallback(kept_at) if milestones else None,
            TimingCallback(),
            FilesCallback(parts, group.is_rank_zero),
        ]
        self.callbacks: list[LoopCallback] = list(filter(None, in_order))

    def train(self, accept_changes: bool, began: float) -> Result:
        settings, parts = self._settings, self.parts
        with self._open_run(accept_changes, began) as run:
            self._take_up(run)
            has_memory_to_spare = parts.objective.device.type == "cpu" and not parts.objective.is_sharded
            with keeping_freed_memory() if has_memory_to_spare else nullcontext():
                for step in run.steps(
                    parts.training_data,
                    settings.batch_size,
                    max_tokens=settings.max_tokens,
                    lengths=parts.lengths,
                    epoch_size=settings.epoch_size,
                    slices=settings.slices,
                    epochs=settings.epochs,
                    steps=settings.steps,
                    collate=self.collate,
                    workers=settings.workers,
                ):
                    self._train_step(run, step)
            return conclude(run, parts, settings, self._best_tracker.best(run.state))

    def _train_step(self, run: TaskRun, step: Step) -> None:
        parts, state, at = self.parts, run.state, run.context.state.position
        phase = parts.phases.enter()
        peak, top_level = parts.phases.all[phase].lr, self._settings.optimizer.lr
        lrs = {group: group.lr(at, state, peak, top_level) for group in parts.optimizer_groups}
        self._update.apply(run, step, lrs)

        examples, counted, *_ = self._update.outcome
        if tokens := counted if parts.lengths is None else sum(int(parts.lengths[i]) for i in examples):
            state[TOKENS] = state.get(TOKENS, 0) + tokens
        row: dict[str, Any] = {group.column("lr"): lr for group, lr in lrs.items()}
        row |= {"epoch": at.epoch} | ({"phase": phase + 1} if self._settings.phases else {})
        row |= {"examples": at.examples + len(examples)} | (
            {TOKENS: state[TOKENS]} if TOKENS in state else {}
        )
        run.log("train", **{name: Latest(value) for name, value in row.items()})

    def _take_up(self, run: TaskRun) -> None:
        """Fit the run to what it has restored, or to how it starts."""
        context, state, parts, settings = run.context, run.context.state, self.parts, self._settings
        run.ignore(*(f"task.{name}" for changes in parts.phases.changes for name in changes))
        manifest, changes = context.checkpointer.restorer.manifest, context.checkpointer.restorer.changes
        if manifest is None:
            state.position = parts.first_position()
            context.log.start_at(run.step)
            if parts.start:
                run.state.update(self._carried.state)
                say(parts.start.report + self._carried.report)
        elif changes:  # with more patience, a run that stopped early goes on
            state.ended_for_good = False
        total = parts.last_step(state.position)
        context.log.run_file.length = {"steps": total, "epochs": None if parts.plan else settings.epochs}
        parts.plan_schedules(total)
        if unreached := parts.phases.first_unreached(total, settings.epochs):
            say(f"The run ends before phase {unreached} begins. Raise steps or epochs to reach it.")
        is_over = state.ended_for_good or (total is not None and run.step >= total)
        is_over |= settings.epochs is not None and run.epoch >= settings.epochs
        if manifest and manifest.progress.ended and is_over and not changes:
            # Check it now, before the log is cut back and loses the test scores.
            whole_best(run, self._best_tracker.best(run.state))

    def identity(self) -> dict[str, Any]:
        """Return the settings and data that decide the result. All processes must call this."""
        parts = self.parts
        valid = fingerprint(parts.data["valid"]) if "valid" in parts.data else None
        data = {"data": fingerprint(parts.training_data), "validation data": valid}
        data |= join().on_rank_zero("the data", parts.contents)
        return self._train_config.identity() | data

    def _open_run(self, accept_changes: bool, began: float) -> TaskRun:
        settings, parts, task = self._settings, self.parts, self._train_config.task
        identity = self.identity()
        tracked: dict[str, Any] = {group.tracked_as: group.optimizer for group in parts.optimizer_groups}
        tracked |= {"model": parts.model, "scaler": self._update.scaler, EMA: parts.average}
        tracked |= _callbacks_of(task, settings.seed)
        spec = TaskSpec(
            task=task,
            identity=identity,
            script_seed=self._script,
            units=units_of([parts.objective.root] if parts.objective.root else []),
            has_test_split="test" in parts.data,
            seconds_spent=time.monotonic() - began,
            never_left_out=parts.initialized,
        )
        return TaskRun(
            spec,
            self.callbacks,
            settings.dir,
            seed=settings.seed,
            save_every=settings.checkpoint.every,
            keep=settings.checkpoint.keep,
            leave_out_frozen=settings.checkpoint.leave_out_frozen,
            log_every=settings.log.every,
            trackers=settings.log.trackers,
            threads=settings.threads,
            time_limit=settings.time_limit,
            requeue=settings.requeue,
            deterministic=settings.deterministic,
            accept_changes=accept_changes,
            **tracked,
        )


def _callbacks_of(task: Task, seed: int) -> dict[str, Callback]:
    """Name the task's callbacks by their classes, so that adding one renames no other."""
    seeds.seed_globals(seed, "callbacks")
    callbacks, named, counts = task.callbacks(), {}, Counter[str]()
    if not isinstance(callbacks, list | tuple) or not all(isinstance(each, Callback) for each in callbacks):
        raise OnwardError(f"{type(task).__name__}.callbacks() must return a list of onward.Callback objects.")
    for callback in callbacks:
        kind = type(callback).__name__.encode("ascii", "ignore").decode()[:80]
        counts[kind] += 1
        named[f"callback_{kind}" + (f"_{counts[kind]}" if counts[kind] > 1 else "")] = callback
    return named
