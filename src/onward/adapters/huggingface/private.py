"""Every private name of transformers and TRL that the adapter uses. A test pins them."""

# ruff: noqa: SLF001

from collections.abc import Callable
from typing import Any

RUN_EPOCH = "_run_epoch"
AFTER_STEP = "_maybe_log_save_evaluate"
SAVE = "_save_checkpoint"
FINALIZE = "_finalize_training"
LOAD_GENERATORS = "_load_rng_state"
LOOPS = ("_inner_training_loop", RUN_EPOCH)
METHODS = (
    *(*LOOPS, AFTER_STEP, SAVE, FINALIZE, LOAD_GENERATORS),
    *("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler"),
)
SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")
"""The attributes from which the logged losses and `train_loss` are worked out."""
REMADE = (
    "_memory_tracker",
    "_mixed_mesh_grads",
    "gather_function",
    "current_gradient_accumulation_steps",
)
"""The attributes that change, but that the Trainer sets again before it needs them."""
GENERATED_BATCHES = "_buffered_inputs"


def run_rest_of_epoch(run_epoch: Callable[..., None], arguments: dict[str, Any], batches_done: int) -> None:
    """Run an epoch from that micro-batch on. The Trainer counts from there only if it is told of a resume."""
    resumed = {"resume_from_checkpoint": "", "steps_trained_in_current_epoch": batches_done}
    run_epoch(**arguments | resumed | {"epochs_trained": arguments["epoch"], "train_dataloader": ()})


def load_checkpoint(trainer: Any, folder: str) -> None:
    """Load one of the Trainer's own checkpoints, whose step `trainer.state` must have by now."""
    trainer._load_from_checkpoint(folder)
    trainer._load_optimizer_and_scheduler(folder)
    trainer._load_scaler(folder)
    trainer._globalstep_last_logged = trainer._initial_global_step = trainer.state.global_step
