"""The trainer: one loop over `Run.steps`. Bad input is refused before the run folder is made."""

import os
import time
from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

from onward import seeds
from onward.checkpoint.weights import EMA
from onward.data.plan import fingerprint
from onward.distributed.launch import join
from onward.distributed.slices import Step
from onward.errors import OnwardError
from onward.intervals import Moments
from onward.metrics.progress import Progress, mute, say
from onward.metrics.window import Latest
from onward.run.importing import require_no_import_under_way
from onward.run.run import Run
from onward.run.seeding import RunSeed
from onward.run.spec import TrainerLink
from onward.script_seeds import ScriptSeed, note_generators, script_seed
from onward.trainer.callbacks.sampling import Sampling
from onward.trainer.callbacks.timing import Timing
from onward.trainer.callbacks.validation import Validation
from onward.trainer.conclusion import Result, conclude, whole_best
from onward.trainer.config.train_config import TrainConfig, config_from_name, config_from_task
from onward.trainer.config.trees import nested
from onward.trainer.memory import keeping_freed_memory
from onward.trainer.optim.update import Update
from onward.trainer.task import Task, say_what_was_read
from onward.trainer.train_state import TrainState, newest_manifest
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
    def __init__(self, train_config: TrainConfig, script: ScriptSeed | None = None) -> None:
        train_config.require_secrets()
        self._script = script or ScriptSeed(train_config.settings.seed)
        self.train_config = train_config
        self.settings = settings = train_config.settings
        group = join()
        mute(not group.is_rank_zero)
        self.parts = parts = TrainState(group, train_config)
        self.model, self.collate = parts.model, parts.phases.around(parts.objective.collate)
        self.validation = Validation(group, parts, settings)
        group.on_rank_zero("the settings", self._require_effect)
        self.sampling = Sampling(parts, settings)
        self.update = Update(
            group, parts.objective, parts.optimizer_groups, settings, self.validation.needs_train_loss
        )
        self._carried = Carried(parts, settings, self.update.scaler)
        milestones = settings.checkpoint.milestones
        self._milestones = (
            Moments.of(None, milestones) if isinstance(milestones, list) else Moments.of(milestones)
        )
        self._files: dict[str, bytes] | None = parts.files() if group.is_rank_zero else {}

    def train(self, accept_changes: bool, began: float) -> Result:
        settings, parts = self.settings, self.parts
        with self._open_run(accept_changes, began) as self.run:
            run, total = self.run, self._take_up()
            self._timing = Timing(self._seen())
            memory = keeping_freed_memory() if parts.objective.device.type == "cpu" else nullcontext()
            try:
                with Progress(run.step, total) as self._progress, memory:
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
                        self._learn(step)
            finally:
                parts.phases.leave()
            return conclude(run, parts, settings, self.validation.best_tracker.best(run.state))

    def _require_effect(self) -> None:
        require_effect_in_training(self.train_config, self.parts, self.validation.is_wanted)

    def _learn(self, step: Step) -> None:
        run, parts = self.run, self.parts
        phase = parts.phases.enter()
        lr, top_level_lr = parts.phases.all[phase].lr, self.settings.optimizer.lr
        rates = {
            optimizer_group: optimizer_group.rate(run._boundary.position, run.state, lr, top_level_lr)
            for optimizer_group in parts.optimizer_groups
        }
        outcome = self.update.apply(run, step, rates)
        if outcome.has_moved and parts.average:
            parts.average.update()
        if outcome.has_moved and self.validation.needs_train_loss:
            self.validation.note_loss(run, outcome.loss)
        tokens = (
            outcome.counted if parts.lengths is None else sum(int(parts.lengths[i]) for i in outcome.examples)
        )
        if tokens:
            run.state["tokens"] = run.state.get("tokens", 0) + tokens
        row: dict[str, Any] = {optimizer_group.column("lr"): rate for optimizer_group, rate in rates.items()}
        row |= {"epoch": run.epoch, **({"phase": phase + 1} if self.settings.phases else {})}
        run.log("train", **{name: Latest(v) for name, v in (row | self._seen(len(outcome.examples))).items()})

    def _between_steps(self, is_last: bool) -> None:
        run, boundary, parts = self.run, self.run._boundary, self.parts
        now = run.step, run.epoch, run.batch_index
        # Left alone, now() would be the last step's, or this one's if the run has just resumed.
        seeds.set_now(seeds.Moment(run.step, run.epoch))
        parts.phases.leave()
        if run._log_every.is_due(*now):
            self.update.require_finite_so_far()
        if self._files is not None:  # the first boundary of this start
            say_what_was_read(self.train_config.task)
            self._apply_changes(boundary.resume.changes)
        else:
            self._progress.show(run.step, boundary.logbook.latest.get("train", {}))
        parts.freezer.apply(parts.phases.number())

        if self.validation.is_due(run, is_last):
            self.update.require_finite_so_far()
            with self._timing.of("validating"):
                self.validation.perform(run, boundary.should_stop)
        if not is_last and self.validation.best_tracker.is_out_of_patience(run.state):
            say(f"Stopping early: {self.settings.eval.patience} validations brought no better checkpoint.")
            run.finish()
        elif self.sampling.is_due(run, is_last) and not boundary.is_stopping:
            with self._timing.of("sampling"):
                self.sampling.perform(run)
        if self._milestones.include(*now) and (run.step or not self._milestones.every):
            run.keep(f"milestone-{run.step}")
        if self._files is not None:
            boundary.journal.write_files(self._files)
            self._files = None
            if parts.is_new and not parts.start:  # only now, so that a refusal is the only message
                say(f"{run.dir}: a new run, from the task's own first weights.")

    def _apply_changes(self, changed: Collection[str]) -> None:
        """What a restore has brought back may not suit the settings that are now accepted."""
        parts, sections = self.parts, {key.partition(".")[0] for key in changed}
        self.validation.forget_outdated(self.run, changed)
        if (manifest := self.run._boundary.resume.manifest) and manifest.fork:  # whose source cleared some
            self.validation.best_tracker.forget_all_but(self.run.state, {*manifest.kept.values()})
        for optimizer_group in parts.optimizer_groups if sections & {"optimizer", "models"} else ():
            if optimizer_group.drop_state_that_lacks_something():
                say(f"`{optimizer_group.tracked_as}` starts afresh: its new settings need other state.")
        if parts.average:
            parts.average.catch_up()
        if manifest and manifest.format == 1 and parts.objective.spares_recurrent_layers:
            self.run._boundary.journal.note_inexact(
                self.run.step, "its recurrent layers now compute in float32"
            )
        if not parts.is_new:
            parts.freezer.resume(parts.phases.number(), bool(sections & {"freeze", "phases", "task"}))

    def _before_save(self) -> None:
        self.update.require_finite_so_far()
        boundary = self.run._boundary
        report = self._timing.report(self._seen(), boundary.saver.stalled_seconds)
        boundary.journal.event("timing", self.run.step, **report)

    def _seen(self, under_way: int = 0) -> dict[str, int]:
        tokens = {"tokens": self.run.state["tokens"]} if "tokens" in self.run.state else {}
        return {"examples": self.run._boundary.position.examples + under_way, **tokens}

    def _take_up(self) -> int | None:
        """Fit the run to what it has restored, or to how it starts. Returns its last step."""
        run, boundary, parts, best_tracker = (
            self.run,
            self.run._boundary,
            self.parts,
            self.validation.best_tracker,
        )
        boundary.needs_same_processes = self.settings.parallel == "fsdp"
        manifest, changes = boundary.resume.manifest, boundary.resume.changes
        if manifest is None:
            boundary.position = parts.first_position()
            boundary.journal.start_at(run.step)
            if parts.start:
                run.state.update(self._carried.state)
                say(parts.start.report + self._carried.report)
        elif changes:  # with more patience, a run that stopped early goes on
            boundary.ended_for_good = False
        total = parts.last_step(boundary.position)
        boundary.journal.run_file.length = {
            "steps": total,
            "epochs": None if parts.plan else self.settings.epochs,
        }
        parts.plan_schedules(total)
        if unreached := parts.phases.first_unreached(total, self.settings.epochs):
            say(f"The run ends before phase {unreached} begins. Raise steps or epochs to reach it.")
        is_over = boundary.ended_for_good or (total is not None and run.step >= total)
        is_over |= self.settings.epochs is not None and run.epoch >= self.settings.epochs
        if manifest and manifest.progress.ended and is_over and not changes:
            whole_best(
                run, best_tracker.best(run.state)
            )  # before the log is cut back, and loses the test scores
        return total

    def _open_run(self, accept_changes: bool, began: float) -> Run:
        settings, parts = self.settings, self.parts
        valid = fingerprint(parts.data["valid"]) if "valid" in parts.data else None
        link = TrainerLink(
            identity=self.train_config.identity()
            | {"data": fingerprint(parts.training_data), "validation data": valid},
            script_seed=self._script,
            seconds_spent=time.monotonic() - began,
            between_steps=self._between_steps,
            before_save=self._before_save,
            best=lambda: self.validation.best_tracker.kept(self.run.state),
            task=self.train_config.task,
            is_sharded=parts.objective.is_sharded,
            scores_at_end="test" in parts.data,
            seeds_around_slices=True,
            never_left_out=parts.initialized,
            # Not the weights: a forward pass may write to them, as Embedding(max_norm=...) does.
            changed_only_by_updates=[
                EMA,
                *(each.tracked_as for each in parts.optimizer_groups if each.is_built_in),
            ],
        )
        tracked: dict[str, Any] = {
            optimizer_group.tracked_as: optimizer_group.optimizer
            for optimizer_group in parts.optimizer_groups
        }
        return Run(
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
            _link=link,
            **tracked | {"model": parts.model, "scaler": self.update.scaler, EMA: parts.average},
        )
