"""Every use of a private name of Lightning, and of the steps of its loops, which are private classes."""

# ruff: noqa: SLF001

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch

from onward import OnwardError
from onward.adapters.lightning.overrides import overridden

NEEDED = (
    *("_run_stage", "_run_sanity_check", "_detect_anomaly"),
    *("_signal_connector.register_signal_handlers", "_checkpoint_connector._select_ckpt_path"),
    *("_checkpoint_connector._restore_modules_and_callbacks", "_checkpoint_connector._ckpt_path"),
    *("_checkpoint_connector._user_managed", "_logger_connector._first_loop_iter"),
    *("fit_loop._data_fetcher", "fit_loop.on_iteration_done", "fit_loop.epoch_loop._results"),
    *("fit_loop.epoch_loop._batches_that_stepped", "fit_loop.epoch_loop._should_check_val_epoch"),
    *("fit_loop.epoch_loop.val_loop._data_fetcher", "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch"),
)
"""Checked on each trainer, so that another release of Lightning is refused at the start."""
MODULE_PLUMBING = ("_metric_attributes", "_param_requires_grad_state", "_current_fx_name")
_OF_LOGGING = (
    "_callback_metrics",
    "_logged_metrics",
    "_progress_bar_metrics",
    "_current_fx",
    "_first_loop_iter",
)
_OF_A_RESULT = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_computed", "_update_count")
_OF_CHECKPOINTING = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


def package_of(trainer: Any) -> Any:
    """Give `lightning.pytorch` or `pytorch_lightning`, which have the same names and separate classes."""
    is_old = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__)
    return import_module("pytorch_lightning" if is_old else "lightning.pytorch")


class _OneBatch:
    """Stands in for Lightning's data fetcher."""

    def __init__(self, batch: Any, is_last: bool) -> None:
        self._batch, self.done = batch, is_last

    def __next__(self) -> tuple[Any, int, int]:
        return self._batch, 0, 0


class Internals:
    """Drives one trainer's loops, which are never told of a restart."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.package = trainer, package_of(trainer)
        for name in NEEDED:
            try:
                attrgetter(name)(trainer)
            except AttributeError:
                raise OnwardError(
                    f"onward.attach() does not know Lightning {self.package.__version__}, whose Trainer has "
                    f"no {name}. Install Lightning 2.6."
                ) from None
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.state = TrainerState(self)
        self.given_ckpt_path: Any = None
        self.resolve_ckpt_path: Callable[[], str | None] = lambda: None
        self._loading_options: tuple[Any, ...] = ()  # fit()'s weights_only

    @property
    def start_method(self) -> str:
        return str(getattr(self.trainer.strategy, "_start_method", "popen"))

    @property
    def validates_by_the_clock(self) -> bool:
        return getattr(self.trainer, "_val_check_time_interval", None) is not None

    @property
    def slurm(self) -> Any:
        """The cluster's environment, if Lightning would requeue the job."""
        environment = self.trainer._accelerator_connector.cluster_environment
        return environment if getattr(environment, "auto_requeue", False) else None

    @contextmanager
    def handing_over(self, train: Callable[[], None]) -> Iterator[None]:
        """Have `fit` set all up, load no checkpoint, leave the signals alone, and call `train`."""
        trainer, connector = self.trainer, self.trainer._checkpoint_connector
        select = connector._select_ckpt_path

        def put_off(stage: Any, ckpt_path: Any, **kwargs: Any) -> None:
            self.given_ckpt_path = ckpt_path or (trainer.ckpt_path if connector._user_managed else None)
            self.resolve_ckpt_path = lambda: select(stage, self.given_ckpt_path, **kwargs)

        def note_options(path: None, *options: Any) -> None:
            self._loading_options = options

        def run_stage() -> None:
            trainer.lightning_module.zero_grad()
            with torch.autograd.set_detect_anomaly(trainer._detect_anomaly):
                train()

        with (
            overridden(trainer, _run_stage=run_stage),
            overridden(connector, _select_ckpt_path=put_off, _restore_modules_and_callbacks=note_options),
            overridden(trainer._signal_connector, register_signal_handlers=lambda: None),
        ):
            yield

    @contextmanager
    def copying_logs(self, log: Callable[[Mapping[str, Any]], None]) -> Iterator[None]:
        """Give `log` all that the loggers get from `self.log`, also where there is no logger."""
        connector = self.trainer._logger_connector
        own = connector.log_metrics

        def log_metrics(metrics: Mapping[str, Any], step: int | None = None) -> None:
            own(metrics, step)
            if metrics and not self.trainer.sanity_checking:
                log(metrics)

        with overridden(connector, log_metrics=log_metrics):
            yield

    def set_up_data(self) -> None:
        """Have Lightning get the training loader and measure it, and end the pass that this begins."""
        self._fit.setup_data()
        _end_pass(self._fit)

    def begin_training(self) -> None:
        self._fit.reset()
        self.trainer._run_sanity_check()
        _end_pass(self._epoch.val_loop)
        self._fit.on_run_start()

    def begin_epoch(self, counters: dict[str, Any], batches_done: int) -> None:
        self.set_counters(counters)
        self._epoch.val_loop._last_val_dl_reload_epoch = -math.inf  # which a restart's sanity check has set
        self.set_up_data()
        self._fit.on_advance_start()
        self._epoch.reset()
        self._epoch.batch_progress.current.increment_by(batches_done)

    @property
    def is_epoch_over(self) -> bool:
        return bool(self._epoch.done)

    def train_on(self, batch: Any, is_known_as_last: bool) -> bool:
        """Train on a batch, validate if that is due, and tell whether the epoch goes on."""
        is_last = self._epoch.batch_progress.current.ready + 1 >= self.trainer.num_training_batches
        fetcher = _OneBatch(batch, is_last or is_known_as_last)
        try:
            self._epoch.advance(fetcher)
        except StopIteration:  # on_train_batch_start has returned -1
            return False
        self._epoch.on_advance_end(fetcher)
        _end_pass(self._epoch.val_loop)
        return not self.is_epoch_over

    def end_stream(self) -> None:
        """Do what follows an epoch's last batch, for one that was not known to be the last in time."""
        self._epoch.batch_progress.is_last_batch = True
        self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if self.trainer.val_check_batch == math.inf and self._epoch._should_check_val_epoch():
            self.trainer.validating = True
            self._epoch._batches_that_stepped -= 1  # the loggers' step, which has moved on already
            self._epoch.val_loop.run()
            self._epoch._batches_that_stepped += 1
            self.trainer.training = True
            _end_pass(self._epoch.val_loop)

    def counters(self) -> dict[str, Any]:
        """Give the progress of the loops, without the state of a loader, which Onward never iterates."""
        return {"epochs": self._fit.epoch_progress.state_dict(), "batches": self._epoch.state_dict()}

    def set_counters(self, counters: dict[str, Any]) -> None:
        self._fit.epoch_progress.load_state_dict(counters["epochs"])
        self._epoch.load_state_dict(counters["batches"])
        self._forget_the_restart()

    def _forget_the_restart(self) -> None:
        epoch = self._epoch
        for loop in (
            self._fit,
            epoch,
            epoch.val_loop,
            epoch.automatic_optimization,
            epoch.manual_optimization,
        ):
            loop.on_iteration_done()

    def take_over(self, path: str) -> tuple[int, int]:
        """Load Lightning's checkpoint, and give how many steps it has had, and batches of its epoch."""
        trainer, epochs, batches = self.trainer, self._fit.epoch_progress, self._epoch.batch_progress
        trainer._checkpoint_connector.restore(path, *self._loading_options)
        self._forget_the_restart()
        # It was saved from inside a hook, so the counters of that batch or that epoch are not level yet.
        done, epoch = batches.current.processed, epochs.current.processed
        is_inside = epochs.current.started > epoch
        is_through = batches.is_last_batch or done >= trainer.num_training_batches
        total, whole = batches.total.processed, done - done % trainer.accumulate_grad_batches
        epochs.reset()
        epochs.increment_by(epoch + (is_inside and is_through))
        batches.reset()
        batches.total.increment_by(total)
        self._epoch._batches_that_stepped += is_inside and (is_through or whole == done)
        return self._epoch._batches_that_stepped, whole if is_inside and not is_through else 0

    @property
    def taken_over_from(self) -> str | None:
        """The file that `ModelCheckpoint` spares."""
        return None if (path := self.trainer.ckpt_path) is None else str(path)

    @taken_over_from.setter
    def taken_over_from(self, path: str | None) -> None:
        self.trainer._checkpoint_connector._ckpt_path = path

    def last_checkpoints(self) -> list[str]:
        own = (each for each in self.trainer.callbacks if hasattr(each, "_find_last_checkpoints"))
        return sorted(path for each in own for path in each._find_last_checkpoints(self.trainer))

    def checkpointing_state(self, callback: Any) -> dict[str, Any]:
        return {"public": callback.state_dict(), "private": _some(callback, _OF_CHECKPOINTING)}

    def load_checkpointing_state(self, callback: Any, state: dict[str, Any]) -> None:
        callback.load_state_dict(state["public"])
        vars(callback).update(state["private"], current_score=state["public"].get("current_score"))


class TrainerState:
    """Holds what a trainer carries from step to step: counters, logged values and their running means."""

    def __init__(self, inside: Internals) -> None:
        self._inside, self._trainer = inside, inside.trainer
        self._results = import_module(f"{inside.package.__name__}.trainer.connectors.logger_connector.result")

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        names = {id(module): name for name, module in trainer.lightning_module.named_modules()}
        return {
            "counters": self._inside.counters(),
            "should_stop": bool(trainer.should_stop),
            "precision": trainer.precision_plugin.state_dict(),
            # After a validation, DistributedDataParallel skips one broadcast of the buffers.
            "wrapper": _some(trainer.model, ["require_forward_param_sync"]),
            "logging": _some(trainer._logger_connector, _OF_LOGGING),
            "results": [
                {key: self._described(result, names) for key, result in results.items()}
                for results in self._collections()
            ],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        self._inside.set_counters(state["counters"])
        trainer.should_stop = state["should_stop"]
        if state["precision"]:
            trainer.precision_plugin.load_state_dict(state["precision"])
        vars(trainer.model).update(state["wrapper"])
        vars(trainer._logger_connector).update(state["logging"])
        modules = dict(trainer.lightning_module.named_modules())
        for results, stored in zip(self._collections(), state["results"], strict=True):
            results.clear()
            for key, described in stored.items():
                if described["is_tensor"] or described["metric"] in modules:
                    results[key] = self._rebuilt(described, modules)

    def _collections(self) -> tuple[Any, Any]:
        epoch = self._trainer.fit_loop.epoch_loop
        return epoch._results, epoch.val_loop._results

    def _described(self, result: Any, names: dict[int, str]) -> dict[str, Any]:
        meta, values = result.meta, _some(result, _OF_A_RESULT)
        if meta.sync.group is not None:
            raise OnwardError(
                f"self.log({meta.name!r}) has a sync_dist_group, which cannot be saved. Drop it."
            )
        arguments = _some(meta, [each.name for each in fields(meta) if each.name != "_sync"])
        return {
            "arguments": arguments | {"reduce_fx": meta.reduce_fx.__name__},
            "sync": [meta.sync.should, meta.sync.rank_zero_only],
            "is_tensor": result.is_tensor,
            # A metric's own state is found in the module.
            "metric": None if result.is_tensor else names.get(id(values.pop("value", None))),
            "values": values,
        }

    def _rebuilt(self, described: dict[str, Any], modules: dict[str, Any]) -> Any:
        meta, (should, rank_zero_only) = self._results._Metadata(**described["arguments"]), described["sync"]
        meta.sync = self._results._Sync(self._trainer.strategy.reduce, should, rank_zero_only)
        result = self._results._ResultMetric(meta, described["is_tensor"])
        vars(result).update(described["values"])
        if not described["is_tensor"]:
            result.value = modules[described["metric"]]
        return result


def _end_pass(loop: Any) -> None:
    """End a loader's workers, persistent ones too, since no checkpoint holds their random state."""
    if loop._data_fetcher is not None:
        loop._data_fetcher.teardown()
        loop._data_fetcher = None


def _some(owner: Any, names: Any) -> dict[str, Any]:
    return {name: vars(owner)[name] for name in names if name in vars(owner)}
