"""Lets a new run go on from one of the Trainer's own checkpoints."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState

import onward
from onward.adapters.huggingface import private
from onward.adapters.huggingface.state import Progress, progress_of, put_progress
from onward.toolkit import say

Asked = str | os.PathLike[str] | bool | None
"""What the script has given as `resume_from_checkpoint`."""
_MARK = "written-under-onward"


def mark(trainer: Any) -> None:
    """Mark the checkpoint that the Trainer is about to write, so that no other run takes it unasked."""
    if trainer.args.should_save:
        folder = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARK).touch()


def choose(trainer: Any, asked: Asked) -> Path | None:
    """Find the checkpoint to go on from. Unasked, that is only one of this same job, cut short."""
    if asked is False:
        return None
    if asked is not None and asked is not True:
        if _state_in(Path(asked)) is None:
            raise onward.OnwardError(
                f"resume_from_checkpoint names {asked}, which has no whole trainer_state.json. Name another "
                "of the Trainer's checkpoints, or give True for the newest that is whole."
            )
        return Path(asked)
    folders = Path(trainer.args.output_dir).glob("checkpoint-*")
    by_step = {int(found[1]): each for each in folders if (found := re.fullmatch(r".*?-(\d+)", each.name))}
    newest = next((by_step[step] for step in sorted(by_step, reverse=True) if _state_in(by_step[step])), None)
    if newest and not asked and (reason := _reason_to_leave(trainer, newest)):
        say(f"Starting afresh, since {newest} {reason}. resume_from_checkpoint=True would go on from it.")
        return None
    return newest


def take_over(trainer: Any, folder: Path, progress: Progress) -> None:
    """Load the checkpoint into the Trainer."""
    state = _state_in(folder)
    if state.best_model_checkpoint:  # which lies beside this one, wherever they have been copied to
        best = folder.with_name(Path(state.best_model_checkpoint).name)
        state.best_model_checkpoint = str(best) if best.is_dir() else None
    put_progress(trainer.state, progress_of(state, trainer.args.output_dir), trainer.args.output_dir)
    private.load_checkpoint(trainer, str(folder))
    progress.taken_over = (
        state.stateful_callbacks if trainer.args.restore_callback_states_from_checkpoint else {}
    )


def catch_up_callbacks(trainer: Any, progress: Progress) -> None:
    """Do what the Trainer's own resume does. Call inside the loop, so that the run finds the changes."""
    states, progress.taken_over, handler = progress.taken_over, None, trainer.callback_handler
    if states is None:
        return
    for name, stored in states.items():
        callbacks = (each for each in handler.callbacks if type(each).__name__ == name)
        for callback, state in zip(callbacks, stored if isinstance(stored, list) else [stored], strict=False):
            vars(callback).update(state.get("attributes", {}))
    if progress.epoch:
        trainer.control = type(handler).on_epoch_begin(handler, trainer.args, trainer.state, trainer.control)


def _state_in(folder: Path) -> Any:
    """The Trainer writes this file last, so a checkpoint that a kill has cut short gives None."""
    try:
        return TrainerState.load_from_json(folder / "trainer_state.json")
    except (OSError, ValueError, TypeError):
        return None


def _reason_to_leave(trainer: Any, folder: Path) -> str | None:
    was, now, scheduler = _state_in(folder), trainer.state, folder / "scheduler.pt"
    control = was.stateful_callbacks.get("TrainerControl", {}).get("args", {})
    if (folder / _MARK).exists():
        return "belongs to another of Onward's runs"
    if was.global_step >= was.max_steps or control.get("should_training_stop"):
        return "is of a job that has finished"
    if not scheduler.exists():
        return "has no optimizer"
    rates = torch.load(scheduler, weights_only=True).get("base_lrs")
    ours = now.max_steps, now.train_batch_size, getattr(trainer.lr_scheduler, "base_lrs", None)
    if (was.max_steps, was.train_batch_size, rates) != ours:
        return "is of a job with another length, batch size or learning rate"
    return None
