"""Scores a trained model as its run did."""

from collections.abc import Mapping
from typing import Any

from onward.distributed.launch import join
from onward.errors import OnwardError, suggestion
from onward.inference.opening import objective_of, opened
from onward.inference.overrides import SCORING
from onward.metrics.progress import mute
from onward.trainer.blocks import compile_model
from onward.trainer.evaluation import Evaluation
from onward.trainer.task import refuse_data_faults, say_what_was_read
from onward.trainer.train_state import data_of

_SPLITS = ("train", "valid", "test")


def evaluate(
    location: str, split: str = "valid", which: str | None = None, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Score a run or an export on a split, and return a row like those of the run's log."""
    group = join()
    mute(not group.is_rank_zero)
    if split not in _SPLITS:
        raise OnwardError(f"--split is {split!r}. {suggestion(split, _SPLITS)}")
    with opened(location, which, group) as trained:
        train_config = trained.train_config(overrides or {}, SCORING, split)
        if (data := data_of(train_config.task, split, train_config.settings.seed)) is None:
            raise OnwardError(
                f"The task of {location} has no {split} data. Choose another --split, or name the data "
                f"in the task's own setting, such as task.{split}=FILE."
            )
        if "task" in (overrides or {}):  # else it is the run's own data, to be scored as the run did
            refuse_data_faults(train_config.task)
        say_what_was_read(train_config.task)
        objective = objective_of(trained, train_config, group)
        if train_config.settings.compile:
            compile_model(objective.model, by_block=False)
        scores = Evaluation(group, objective, data, train_config.settings).scores() or {}
        return {"step": trained.moment.step, "split": split, **scores}
