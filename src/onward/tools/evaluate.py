"""Scores a trained model as its run did."""

from collections.abc import Mapping
from typing import Any

from onward.errors import OnwardError, suggestion
from onward.parallel.launch import join
from onward.record.progress import mute
from onward.tools.opening import opened, ready_to_use
from onward.tools.overrides import SCORING
from onward.training.assembly import data_of
from onward.training.blocks import compile_model
from onward.training.evaluation import Evaluation
from onward.training.task import refuse_data_faults, say_what_was_read

_SPLITS = ("train", "valid", "test")


def evaluate(
    location: str, split: str = "valid", which: str | None = None, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """A row like those of the run's log."""
    group = join()
    mute(not group.is_leader)
    if split not in _SPLITS:
        raise OnwardError(f"--split is {split!r}. {suggestion(split, _SPLITS)}")
    with opened(location, which, group) as trained:
        job = trained.job(overrides or {}, SCORING, split)
        if (data := data_of(job.task, split, job.settings.seed)) is None:
            raise OnwardError(
                f"The task of {location} has no {split} data. Choose another --split, or name the data "
                f"in the task's own setting, such as task.{split}=FILE."
            )
        if "task" in (overrides or {}):  # else it is the run's own data, to be scored as the run did
            refuse_data_faults(job.task)
        say_what_was_read(job.task)
        objective = ready_to_use(trained, job, group)
        if job.settings.compile:
            compile_model(objective.model, by_block=False)
        scores = Evaluation(group, objective, data, job.settings).scores() or {}
        return {"step": trained.moment.step, "split": split, **scores}
