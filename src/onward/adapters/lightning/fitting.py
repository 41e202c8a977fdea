"""One call of `trainer.fit`: Onward's loops choose the batches, and Lightning does the work on each."""

import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pickle import UnpicklingError
from typing import Any

from torch import nn

from onward import OnwardError
from onward.adapters.lightning.checkpoint_files import CheckpointFiles
from onward.adapters.lightning.internals import MODULE_PLUMBING, Internals
from onward.adapters.lightning.optimizers import OptimizersInUse
from onward.adapters.lightning.overrides import overridden
from onward.adapters.lightning.refusals import checked_loader, require_supported_fit
from onward.toolkit import DrivenRun, pass_over, say, start_at

_RESERVED = ("self", "split", "step")  # by run.log


class Fit:
    """Runs Lightning's training stage inside a run. One step of the run is one accumulation group."""

    def __init__(self, inside: Internals, dir: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        self._inside = inside
        self._trainer = inside.trainer
        self._dir = dir
        self._options = {"leave_out_frozen": "after_first", "requeue": bool(inside.slurm), **options}
        self._batches_taken_over = 0
        self.has_ended = False

    def train(self) -> None:
        inside, trainer = self._inside, self._trainer
        inside.set_up_data()
        require_supported_fit(inside)
        if trainer.fit_loop.skip:
            return
        loader, files = checked_loader(trainer), CheckpointFiles(inside, self._dir)
        self._in_use = OptimizersInUse(trainer, inside.package.utilities.types.LRSchedulerConfig)
        pass_over(*self._machinery())
        with self._open({**self._tracked(), "trainer": inside.state, "checkpoint_files": files}) as run:
            self._run = run
            run.ignore(*MODULE_PLUMBING)
            source = self._checkpoint_to_take_over()
            roots = {"dataset": loader.dataset, "train_loader": loader, "in_use": self._in_use.mirror}
            with files.following(run), inside.copying_logs(self._log):
                for _ in run.epochs_until(self._is_over, lambda: self._start(source), **roots):
                    self._epoch()
        self._in_use.put_back()
        trainer.fit_loop.on_run_end()
        self.has_ended = True

    def _open(self, tracked: dict[str, Any]) -> DrivenRun:
        """Open the run. As in Lightning, a callback or a data module is never given an empty state."""
        with ExitStack() as stack:
            for each in (*self._trainer.callbacks, self._trainer.datamodule):
                if each is not None:
                    load = partial(_load_unless_empty, each.load_state_dict)
                    stack.enter_context(overridden(each, load_state_dict=load))
            return DrivenRun(self._dir, **tracked | self._options)

    def _is_over(self) -> bool:
        return bool(self._trainer.fit_loop.done)

    def _start(self, source: str | None) -> None:
        """Take over inside the loop, so that all that Lightning loads is state, and is never loaded again."""
        trainer, run = self._trainer, self._run
        if source:
            try:
                step, self._batches_taken_over = self._inside.take_over(source)
            except (OSError, EOFError, RuntimeError, KeyError, UnpicklingError) as error:
                raise OnwardError(
                    f"Lightning cannot go on from {source} ({type(error).__name__}: {error}). Name another "
                    "checkpoint in ckpt_path, or none to start from the beginning."
                ) from error
            start_at(
                run, step, trainer.current_epoch, self._batches_taken_over // trainer.accumulate_grad_batches
            )
            say(f"{run.dir}: taking over from {source}, at Lightning's step {trainer.global_step}.")
        if run.is_new:
            run.state["counters"] = self._inside.counters()
        run.expect(self._likely_steps(), trainer.max_epochs if trainer.max_epochs > 0 else None)
        self._inside.begin_training()
        self._in_use.note()

    def _epoch(self) -> None:
        inside, trainer, run = self._inside, self._trainer, self._run
        self._in_use.put_back()
        # After a restart, run.state is as it was at the top of this epoch. The first step restores the rest.
        inside.begin_epoch(run.state["counters"], self._batches_taken_over)
        self._batches_taken_over = 0
        self._in_use.note()
        if not inside.is_epoch_over:
            self._steps(trainer.accumulate_grad_batches)
        run.raise_pending()
        trainer.fit_loop.on_advance_end()
        self._in_use.note()
        run.state["counters"] = inside.counters()

    def _steps(self, size: int) -> None:
        inside = self._inside
        for group in self._run.batches(checked_loader(self._trainer), accumulate=size):
            self._in_use.put_back()
            last = len(group) if len(group) < size else None
            goes_on = all(inside.train_on(batch, n == last) for n, batch in enumerate(group, start=1))
            self._in_use.note()
            if not goes_on:
                return
        self._in_use.put_back()
        inside.end_stream()

    def _log(self, values: Mapping[str, Any]) -> None:
        named = {f"{name}_" if name in _RESERVED else name: values[name] for name in sorted(values)}
        self._run.log("valid" if self._trainer.validating else "train", **named)

    def _checkpoint_to_take_over(self) -> str | None:
        """Go on from Lightning's checkpoint only where the script would have, and only at the first start."""
        inside, folder = self._inside, self._run.dir
        if not self._run.is_new:
            if inside.given_ckpt_path:
                say(f"{folder} has a checkpoint of its own, so ckpt_path is not used.")
            return None
        source = inside.resolve_ckpt_path()
        if source is None and (last := inside.last_checkpoints()):
            say(
                f"{folder}: starting from the beginning, not from {last[0]}. To go on from there, give "
                'fit() ckpt_path="last", and attach() an empty folder.'
            )
        return source

    def _likely_steps(self) -> int | None:
        trainer = self._trainer
        per_step = 1 if trainer.lightning_module.automatic_optimization else len(trainer.optimizers) or 1
        limits = [math.ceil(trainer.max_steps / per_step)] if trainer.max_steps >= 0 else []
        if trainer.max_epochs >= 0 and trainer.num_training_batches < math.inf:
            per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            limits.append(trainer.max_epochs * per_epoch)
        return min(limits, default=None)

    def _machinery(self) -> tuple[type, ...]:
        """List the classes whose objects only report, or whose state the adapter stores itself."""
        package, callbacks = self._inside.package, self._inside.package.callbacks
        return (
            *(package.Trainer, package.strategies.Strategy, package.core.optimizer.LightningOptimizer),
            *(package.loggers.Logger, package.profilers.Profiler),
            *(callbacks.ProgressBar, callbacks.ModelSummary, callbacks.Timer, callbacks.ModelCheckpoint),
        )

    def _tracked(self) -> dict[str, Any]:
        trainer, machinery = self._trainer, self._machinery()
        objects = [("model", trainer.lightning_module), ("datamodule", trainer.datamodule)]
        objects += [("optimizer", each) for each in trainer.optimizers]
        objects += [("scheduler", each.scheduler) for each in trainer.lr_scheduler_configs]
        for callback in (each for each in trainer.callbacks if not isinstance(each, machinery)):
            name = re.sub(r"\W", "_", type(callback).__name__, flags=re.ASCII)
            # An average of the weights may be too large to be found.
            held = {key: each for key, each in vars(callback).items() if isinstance(each, nn.Module)}
            known = set(trainer.lightning_module.modules())
            objects += [(name, callback), *((f"{name}_{k}", v) for k, v in held.items() if v not in known)]
        tracked: dict[str, Any] = {}
        for name, value in objects:
            names = (name, *(f"{name}_{number}" for number in range(2, len(objects) + 1)))
            tracked[next(each for each in names if each not in tracked)] = value
        return tracked


def _load_unless_empty(load: Callable[[Any], None], state: Any) -> None:
    if state:
        load(state)
