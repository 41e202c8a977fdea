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
from onward.errors import DamageError, OnwardError, RunFailure
from onward.loop.orders import where_to_run
from onward.record.progress import Progress, format_values, say
from onward.record.window import Latest
from onward.run import Run, TrainerLink
from onward.store.checkpoint import Checkpoint, readable
from onward.store.folder import open_folder
from onward.store.layout import ASSETS, CONFIG
from onward.store.modules import ModuleState
from onward.store.tracked import restore_part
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
        self._fix_what_the_first_start_chose()
        device = choose_device(self.settings.device)
        self.data = {
            split: data for split in ("train", "valid", "test") if (data := self._data(split)) is not None
        }
        self.lengths = self.task.lengths(self.data["train"])
        batching = Batching(self.settings.batch_size, self.settings.max_tokens, lengths=self.lengths)
        self.plan = Plan(self.data["train"], batching, self.settings.seed)

        seeds.seed_globals(self.settings.seed, "model")
        self.model = self.task.model()
        if not isinstance(self.model, nn.Module):
            raise OnwardError("A task's model() must return an nn.Module. Put several in an nn.ModuleDict.")
        self.objective = Objective(self.task, self.model.to(device).train(), device, self.settings.precision)
        self.update = Update(self.objective, self.settings)
        self.validation = (
            Validation(self._evaluation("valid"), self.settings.eval) if "valid" in self.data else None
        )
        self._files: dict[str, bytes] | None = self._files_of_the_run()

    def train(self, accept_changes: bool, began: float) -> Result:
        settings = self.settings
        with self._open_run(accept_changes, began) as self.run:
            run = self.run
            self.total = self.plan.last_step(run._boundary.position, settings.epochs, settings.steps)
            resume = run._boundary.resume
            had_ended = resume.manifest and resume.manifest.progress.ended
            if had_ended and run.step >= self.total and not resume.changes:
                self._whole_best()  # before the log is cut back, which would cost it the test scores
            with Progress(run.step, self.total) as self._progress:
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
                    rate = settings.optimizer.lr * rate_factor(settings.schedule, run.step, self.total)
                    self.update.apply(run, step, rate)
                    run.log(lr=Latest(rate), epoch=Latest(run.epoch))
            return self._conclude()

    def _between_steps(self) -> None:
        run, boundary = self.run, self.run._boundary
        if self._files is not None:  # the first boundary of this start
            forget_outdated_best(run, boundary.resume.changes)
        else:
            self._progress.show(run.step, boundary.journal.latest.get("train", {}))
        if self.validation:
            # Left alone, now() would be the last step's, or this one's if the run has just resumed.
            seeds.set_now(seeds.Moment(run.step, run.epoch))
            self.validation.run_if_due(run, run.step >= self.total, boundary.stops.is_due)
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
            seeds.set_now(
                seeds.Moment(chosen, checkpoint.manifest.progress.epoch)
            )  # as when it was validated
        if "test" in self.data:
            scores["test"] = self._evaluation("test").scores()
            run.log("test", checkpoint=chosen, **scores["test"])
        say(f"{folder}: finished at step {run.step}.")
        for split, values in scores.items():
            say(f"checkpoint {chosen}  {split}  {format_values(values)}")
        return Result(self.model.eval(), run.step, scores)

    def _whole_best(self) -> Checkpoint | None:
        """None where the model already holds the weights to go on with."""
        run, folder = self.run, self.run._boundary.folder
        best = run.state.get(BEST)
        if not best or best["step"] == run.step:
            return None
        try:
            checkpoint = Checkpoint(folder, best["step"])
            checkpoint.verify()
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
        identity = self.job.identity() | {"data": self.plan.identity["data"], "validation data": valid}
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
            _link=TrainerLink(identity, time.monotonic() - began, self._between_steps, self.task),
            model=self.model,
            optimizer=self.update.optimizer,
            scaler=self.update.scaler,
        )

    def _fix_what_the_first_start_chose(self) -> None:
        """Before the data is prepared, because a mean over it depends on the thread count too."""
        newest = next(readable(open_folder(where_to_run(self.settings.dir))), None)
        earlier = newest.manifest.identity if newest else {}
        self.settings.slices = self.settings.slices or earlier.get("slices") or 1
        self.settings.threads = self.settings.threads or earlier.get("threads") or torch.get_num_threads()
        torch.set_num_threads(self.settings.threads)

    def _data(self, split: str) -> Any:
        # One key for all splits, so that a random split made in each call agrees with itself.
        seeds.seed_globals(self.settings.seed, "data")
        data = self.task.data(split)
        if data is not None or split == "train":
            size_of(data, f"The {split} data")
        return data

    def _evaluation(self, split: str) -> Evaluation:
        return Evaluation(self.objective, self.data[split], self.settings)

    def _files_of_the_run(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as directory:
            self.task.export(Path(directory))
            paths = [path for path in sorted(Path(directory).rglob("*")) if path.is_file()]
            files = {f"{ASSETS}/{path.relative_to(directory)}": path.read_bytes() for path in paths}
        return files | {CONFIG: to_yaml(self.job.config()).encode()}
