"""Opens a run's checkpoint or an export, for Python and for the commands that use a model."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from onward import seeds
from onward.checkpoint.layout import EXPORT_NOTE, is_run
from onward.checkpoint.reading import Checkpoint, pick
from onward.distributed.group import Group
from onward.errors import DamageError, OnwardError
from onward.inference.from_export import FromExport, read_note
from onward.inference.from_run import FromRun
from onward.inference.trained import Trained
from onward.script_seeds import leaving_no_trace
from onward.storage.folder import Folder, open_folder
from onward.trainer.config.train_config import TrainConfig
from onward.trainer.config.trees import nested
from onward.trainer.devices import choose_device
from onward.trainer.objective import Objective


def load(path: str | os.PathLike[str], checkpoint: str | int | None = None, **settings: Any) -> nn.Module:
    """The model of a run or an export, on the CPU and in eval mode. It needs no training data.

    `checkpoint` is "last", "best", a step or a kept name: by default the best, or else the last.
    `settings` are as in a config; `task="file.py:Class"` names a task whose file has moved.
    """
    with leaving_no_trace(), opened(path, None if checkpoint is None else str(checkpoint)) as trained:
        return trained.model(trained.train_config(nested(settings))).cpu()


@contextmanager
def opened(
    location: str | os.PathLike[str], which: str | None, group: Group | None = None
) -> Iterator[Trained]:
    folder = open_folder(location)
    with ExitStack() as held, damage_explained(folder):
        if is_run(folder):
            # One process chooses, because a live run may save another checkpoint in between.
            step = (group or Group()).on_rank_zero(
                "the checkpoint", lambda: pick(folder, which, "weights").step
            )
            yield FromRun(Checkpoint(folder, step).as_kept(which or "best"), held)
        elif (note := read_note(folder)) is None:
            fault = (
                f"it has no checkpoints, and no readable {EXPORT_NOTE}"
                if folder.names()
                else "it is missing or empty"
            )
            raise OnwardError(
                f"{folder} is not a run folder or an export: {fault}. Give the `dir` that the run trained "
                "in, or the --out of `onward export`."
            )
        elif which not in (None, str(note["step"])):
            raise OnwardError(f"{folder} is an export, which holds one set of weights. Name no checkpoint.")
        else:
            yield FromExport(folder, held, note)


@contextmanager
def damage_explained(folder: Folder, cure: str = "; choose one with --checkpoint") -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise DamageError(
            f"{error}.\nNothing was written. `onward check {folder}` lists the whole checkpoints{cure}."
        ) from None


def ready_to_use(trained: Trained, train_config: TrainConfig, group: Group) -> Objective:
    """The model on its device, with `onward.now()` as when it was validated."""
    settings = train_config.settings
    device = choose_device(settings.device, settings.deterministic, group.size)
    model = trained.model(train_config).to(device)
    seeds.set_now(trained.moment)
    return Objective(train_config.task, model, device, settings.precision)
