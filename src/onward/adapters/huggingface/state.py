"""What a run tracks of a Trainer, beside its model, optimizer and scheduler."""

import copy
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import onward
from onward.adapters.huggingface import private

_PROGRESS = ("epoch", "global_step", "num_input_tokens_seen", "total_flos", "best_metric", "best_global_step")
_MEASURED = ("_runtime", "_per_second", "_preparation_time", "_compilation_time", "step_time")
_STORABLE = (int, float, str, list, type(None), np.generic, np.ndarray, torch.Tensor)
_ARGUMENTS = (
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm", "label_smoothing_factor"),
    *("neftune_noise_alpha", "bf16", "fp16", "data_seed", "metric_for_best_model", "world_size"),
)
_WITHOUT_AN_END = ("constant", "constant_with_warmup", "inverse_sqrt", "reduce_lr_on_plateau")
# By each of the Trainer's saves, and by Accelerate's sampler for each epoch.
_SET_AGAIN = ("config.architectures", "config.dtype", "batch_sampler.sampler.generator")
_REPORTERS = ("transformers.integrations", "transformers.trainer_callback", "transformers.utils.notebook")


def repeatable(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out timings and memory use, which differ between equal runs, and what cannot be stored."""
    return {
        name: value
        for name, value in logs.items()
        if isinstance(value, _STORABLE) and not name.endswith(_MEASURED) and "_mem_" not in name
    }


class Progress:
    """Holds the place in the Trainer's loop, and stores the Trainer's own counters with it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.is_restored = False
        self.epoch = 0
        """The latest that the callbacks have been told of."""
        self.batches = 0
        """The micro-batches of that epoch that are done."""
        self.last_update: tuple[Any, Any] = None, None
        """The latest gradient norm and learning rate."""
        self.taken_over: dict[str, Any] | None = None
        """The callbacks' states from the Trainer's own checkpoint, until the callbacks have caught up."""

    def state_dict(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        return {
            "place": [self.epoch, self.batches, self.last_update, self.taken_over],
            "sums": {name: getattr(trainer, name) for name in private.SUMS},
            "control": dict(vars(trainer.control)),
            "state": progress_of(state, trainer.args.output_dir),
        }

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        trainer, self.is_restored = self._trainer, True
        self.epoch, self.batches, self.last_update, self.taken_over = stored["place"]
        vars(trainer).update(stored["sums"])
        vars(trainer.control).update(stored["control"])
        put_progress(trainer.state, stored["state"], trainer.args.output_dir)

    def move_output(self, folder: str) -> None:
        """Change the Trainer's `output_dir`, and look for the best checkpoint there."""
        trainer = self._trainer
        put_progress(trainer.state, progress_of(trainer.state, trainer.args.output_dir), folder)
        trainer.args.output_dir = folder


def progress_of(state: Any, folder: str) -> dict[str, Any]:
    """Give what training changes in a `TrainerState`. A best checkpoint in `folder` may move with that."""
    best = state.best_model_checkpoint and Path(state.best_model_checkpoint).absolute()
    return {name: getattr(state, name) for name in _PROGRESS} | {
        "log_history": list(map(repeatable, state.log_history)),
        "best_model_checkpoint": best
        and (best.name if best.parent == Path(folder).absolute() else str(best)),
    }


def put_progress(state: Any, progress: Mapping[str, Any], folder: str) -> None:
    best = progress["best_model_checkpoint"]
    vars(state).update(progress, best_model_checkpoint=best and os.path.join(folder, best))


class Arguments:
    """Holds the arguments that decide the steps and that no other object shows.

    A run compares the attributes of any tracked object that holds an optimizer, and refuses an edit by name.
    """

    def __init__(self, trainer: Any) -> None:
        values = {name: copy.deepcopy(getattr(trainer.args, name)) for name in _ARGUMENTS}
        values = {name: getattr(value, "value", value) for name, value in values.items()}
        has_an_end = values["lr_scheduler_type"] not in _WITHOUT_AN_END or 0 < values["warmup_steps"] < 1
        vars(self).update(values, schedule_length=trainer.state.max_steps if has_an_end else None)
        self.optimizer = trainer.optimizer

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        vars(self).update(stored)


class Searched(SimpleNamespace, onward.Callback):
    """Leads the search for state to the Trainer and its callbacks.

    These go by the names of their classes, since their places in the list shift when a logger is added.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer=trainer, **callbacks_by_name(trainer))


def callbacks_by_name(trainer: Any) -> dict[str, Any]:
    seen, named = Counter[str](), {}
    for callback in trainer.callback_handler.callbacks:
        seen[name := type(callback).__name__] += 1
        named[name if seen[name] == 1 else f"{name}_{seen[name]}"] = callback
    return named


def not_searched(trainer: Any) -> list[str]:
    """Name what `Progress` stores, what the Trainer works out anew, and its loggers and progress bars."""
    fields = (*_PROGRESS, "log_history", "best_model_checkpoint", "stateful_callbacks")
    own = (*private.SUMS, *private.REMADE, *(f"state.{name}" for name in fields), "control", "accelerator")
    reporters = (
        name
        for name, callback in callbacks_by_name(trainer).items()
        if type(callback).__module__.startswith(_REPORTERS) and not hasattr(callback, "state")
    )
    return [*(f"trainer.{name}" for name in own), *_SET_AGAIN, *reporters]
