"""The trainer: one loop over `Run.steps`. Bad input is refused before the run folder is made."""

import os
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onward import seeds
from onward.data.plan import Batching, Plan, fingerprint, size_of
from onward.data.streams import is_stream
from onward.errors import DamageError, OnwardError, RunFailure
from onward.loop.options import TrainerLink
from onward.loop.orders import where_to_run
from onward.loop.stream_feed import stream_batch_size
from onward.parallel.launch import join
from onward.record.progress import Progress, format_values, mute, say
from onward.record.window import Latest
from onward.run import Run
from onward.store.checkpoint import Checkpoint, readable
from onward.store.folder import open_folder
from onward.store.layout import ASSETS, CONFIG
from onward.store.modules import ModuleState
from onward.store.tracked import restore_part
from onward.training.blocks import compile_model, recompute_activations, restore_forwards, shard
from onward.training.config import nested, to_yaml
from onward.training.devices import choose_device
from onward.training.evaluation import Evaluation
from onward.training.job import Job, job_from_name, job_from_task
from onward.training.objective import Objective
from onward.training.schedules import rate_factor
from onward.training.task import Task
from onward.training.update import Update
from onward.training.validation import BEST, Validation, forget_outdated_best


@dataclass(frozen=True)
class Result:
    """A finished run. `model` holds the best weights, or the last where there is no validation."""

    model: nn.Module
    step: int
    scores: Mapping[str, Mapping[str, Any]]
    """Those weights' scores by split: "valid" and "test"."""


def train(what: Task | str | os.PathLike[str], /, *, accept_changes: bool = False, **settings: Any) -> Result:
    """Start or resume a task, or anything that `onward train` takes. Settings are as in a config."""
    began = time.monotonic()
    if isinstance(what, Task):
        job = job_from_task(what, settings)
    elif isinstance(what, str | os.PathLike):
        job = job_from_name(os.fspath(what), nested(settings))
    else:
        raise OnwardError(f"train() takes an instance of onward.Task, or a name, not {what!r}.")
    return Trainer(job).train(accept_changes, began)


class Trainer:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.task, self.settings = job.task, job.settings
        self.group = join()
        mute(not self.group.is_leader)
        self._fix_what_the_first_start_chose()
        device = choose_device(self.settings.device, self.settings.deterministic, self.group.size)
        self.data = {
            split: data for split in ("train", "valid", "test") if (data := self._data(split)) is not None
        }
        self.lengths, self.plan = self._plan()
        self.objective = self._objective(device)
        self.model = self.objective.model
        self.update = Update(self.group, self.objective, self.settings)
        self.validation = (
            Validation(self._evaluation("valid"), self.settings.eval) if "valid" in self.data else None
        )
        self._files: dict[str, bytes] | None = self._files_of_the_run() if self.group.is_leader else {}

    def train(self, accept_changes: bool, began: float) -> Result:
        settings = self.settings
        with self._open_run(accept_changes, began) as self.run:
            run, boundary = self.run, self.run._boundary
            boundary.needs_same_processes = settings.parallel == "fsdp"
            total = settings.steps
            if self.plan:
                total = self.plan.last_step(boundary.position, settings.epochs, settings.steps)
            had_ended = boundary.resume.manifest and boundary.resume.manifest.progress.ended
            if had_ended and total is not None and run.step >= total and not boundary.resume.changes:
                self._whole_best()  # before the log is cut back, which would cost it the test scores
            with Progress(run.step, total) as self._progress:
                for step in run.steps(
                    self.data["train"],
                    settings.batch_size,
                    max_tokens=settings.max_tokens,
                    lengths=self.lengths,
                    slices=settings.slices,
                    epochs=settings.epochs,
                    steps=settings.steps,
                    collate=self.objective.collate,
                    workers=settings.workers,
                ):
                    rate = settings.optimizer.lr * rate_factor(settings.schedule, run.step, total or 0)
                    self.update.apply(run, step, rate)
                    run.log(lr=Latest(rate), epoch=Latest(run.epoch))
            return self._conclude()

    def _between_steps(self, is_last: bool) -> None:
        run, boundary = self.run, self.run._boundary
        if run._log_every.is_due(run.step, run.epoch, run.batch_index):
            self.update.require_finite_so_far()
        if self._files is not None:  # the first boundary of this start
            forget_outdated_best(run, boundary.resume.changes)
        else:
            self._progress.show(run.step, boundary.logbook.latest.get("train", {}))
        if self.validation and self.validation.is_due(run, is_last):
            self.update.require_finite_so_far()
            # Left alone, now() would be the last step's, or this one's if the run has just resumed.
            seeds.set_now(seeds.Moment(run.step, run.epoch))
            self.validation.perform(run, boundary.should_stop)
        if self._files is not None:
            boundary.journal.write_files(self._files)
            self._files = None

    def _conclude(self) -> Result:
        """Go back to the best weights, and score the test split with them."""
        run, folder = self.run, self.run._boundary.folder
        scores, chosen = {}, run.step
        if best := run.state.get(BEST):
            scores["valid"], chosen = best["scores"], best["step"]
        elif (last := run._boundary.saver.last) and BEST in last.kept:
            run.keep(BEST)  # validation was given up on the way, and an export must not take its old best
        if checkpoint := self._whole_best():
            with checkpoint:
                restore_part(checkpoint, "model", ModuleState("model", self.model).restore_weights)
            # As when it was validated.
            seeds.set_now(seeds.Moment(chosen, checkpoint.manifest.progress.epoch))
        if "test" in self.data:
            scores["test"] = self._evaluation("test").scores()
            run.log("test", checkpoint=chosen, **scores["test"])
        say(f"{folder}: finished at step {run.step}.")
        for split, values in scores.items():
            say(f"checkpoint {chosen}  {split}  {format_values(values)}")
        restore_forwards(self.model)
        return Result(self.model.eval(), run.step, scores)

    def _whole_best(self) -> Checkpoint | None:
        """None where the model already holds the weights to go on with."""
        run, folder = self.run, self.run._boundary.folder
        best = run.state.get(BEST)
        if not best or best["step"] == run.step:
            return None
        try:
            checkpoint = Checkpoint(folder, best["step"])
            self.group.on_leader("the best checkpoint", checkpoint.verify)
        except (DamageError, OSError) as error:
            raise RunFailure(
                f"{folder} has finished, but its best checkpoint (step {best['step']}) is damaged.\n"
                f"{error}.\n"
                f"Copy it back from a backup and give the same command again, or use the weights of step "
                f"{run.step}: onward export {folder} --checkpoint last --out DIR"
            ) from None
        return checkpoint

    def _open_run(self, accept_changes: bool, began: float) -> Run:
        settings = self.settings
        valid = fingerprint(self.data["valid"]) if "valid" in self.data else None
        identity = self.job.identity() | {"data": fingerprint(self.data["train"]), "validation data": valid}
        return Run(
            settings.dir,
            seed=settings.seed,
            save_every=settings.checkpoint.every,
            keep=settings.checkpoint.keep,
            leave_out_frozen=settings.checkpoint.leave_out_frozen,
            log_every=settings.log.every,
            threads=settings.threads,
            time_limit=settings.time_limit,
            accept_changes=accept_changes,
            requeue=settings.requeue,
            _link=TrainerLink(
                identity,
                time.monotonic() - began,
                self._between_steps,
                self.update.require_finite_so_far,
                self.task,
                self.objective.is_sharded,
                scores_at_end="test" in self.data,
            ),
            model=self.model,
            optimizer=self.update.optimizer,
            scaler=self.update.scaler,
        )

    def _fix_what_the_first_start_chose(self) -> None:
        """Before the data is prepared, because a mean over it depends on the thread count too."""
        settings = self.settings

        def choices() -> tuple[int, int]:
            newest = next(readable(open_folder(where_to_run(settings.dir))), None)
            earlier = newest.manifest.identity if newest else {}
            return earlier.get("slices", self.group.size), earlier.get("threads", torch.get_num_threads())

        slices, threads = self.group.on_leader("the start", choices)
        settings.slices, settings.threads = settings.slices or slices, settings.threads or threads
        torch.set_num_threads(settings.threads)

    def _data(self, split: str) -> Any:
        # One key for all splits, so that a random split made in each call agrees with itself.
        seeds.seed_globals(self.settings.seed, "data")
        data = self.task.data(split)
        if (data is not None or split == "train") and not is_stream(data):
            size_of(data, f"The {split} data")
        return data

    def _plan(self) -> tuple[Any, Plan | None]:
        """The training examples' lengths, and their plan. A stream has neither."""
        settings, data = self.settings, self.data["train"]
        lengths = None if is_stream(data) else self.task.lengths(data)
        batching = Batching(settings.batch_size, settings.max_tokens, lengths=lengths)
        if not is_stream(data):
            return lengths, Plan(data, batching, settings.seed)
        stream_batch_size(batching)
        if settings.steps is None and settings.schedule.depends_on_length:
            raise OnwardError("The schedule needs the run's length, which a stream does not tell. Set steps.")
        return None, None

    def _objective(self, device: torch.device) -> Objective:
        settings = self.settings
        seeds.seed_globals(settings.seed, "model")
        if not isinstance(model := self.task.model(), nn.Module):
            raise OnwardError("A task's model() must return an nn.Module. Put several in an nn.ModuleDict.")
        is_sharded = settings.parallel == "fsdp" and self.group.size > 1
        if settings.activation_checkpointing:
            recompute_activations(model)
        if settings.compile:
            compile_model(model, by_block=is_sharded)
        # FSDP moves one block at a time to the device, and keeps only its shard there.
        through_fsdp = shard(model, device, self.group.size) if is_sharded else None
        model = model if is_sharded else model.to(device)
        return Objective(self.task, model.train(), device, settings.precision, through_fsdp)

    def _evaluation(self, split: str) -> Evaluation:
        return Evaluation(self.group, self.objective, self.data[split], self.settings)

    def _files_of_the_run(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as directory:
            self.task.export(Path(directory))
            paths = [path for path in sorted(Path(directory).rglob("*")) if path.is_file()]
            files = {f"{ASSETS}/{path.relative_to(directory)}": path.read_bytes() for path in paths}
        return files | {CONFIG: to_yaml(self.job.config()).encode()}
