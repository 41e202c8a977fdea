"""Writes a model's predictions for a file.

The batches are those of validation, so the bytes do not depend on the number of processes. The ranks take the
batches in turn, and rank 0 writes each line as soon as all before it are written.
"""

import os
from collections.abc import Generator, Mapping, Sequence, Sized
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from onward import seeds
from onward.data.plan import size_of
from onward.data.streams import is_stream
from onward.distributed.launch import join
from onward.errors import OnwardError
from onward.inference.opening import objective_of, opened
from onward.inference.outputs import OutputFile, real_location
from onward.inference.overrides import PREDICTING
from onward.inference.predictions import Format, format_of
from onward.inference.staging import writing
from onward.metrics.progress import Progress, mute, say
from onward.trainer.caching import storing_nothing
from onward.trainer.config.task_fields import task_paths
from onward.trainer.devices import autocast, to_device
from onward.trainer.evaluation import Evaluation
from onward.trainer.task import Task, refuse_data_faults, say_what_was_read

_Columns = Mapping[str, Sequence[Any]]


class _Predicted(NamedTuple):
    """One batch's column names and encoded rows."""

    names: list[str]
    lines: dict[int, bytes]
    """By the example's place in the input."""


def predict(
    location: str, source: str, out: str, which: str | None = None, overrides: Mapping[str, Any] | None = None
) -> None:
    group = join()
    mute(not group.is_rank_zero)
    form, path = format_of(out), Path(os.path.expanduser(source))
    _require_input(path, out)
    target = OutputFile(out, "predict")
    group.on_rank_zero("the output", target.require_replaceable)
    with opened(location, which, group) as trained, ExitStack() as held, storing_nothing():
        train_config = trained.train_config(overrides or {}, PREDICTING)
        _require_unread(out, train_config.task)
        seeds.seed_globals(train_config.settings.seed, "data")
        data = train_config.task.inputs(path)
        total = None if is_stream(data) else size_of(data, f"The input {source}")
        refuse_data_faults(train_config.task)
        say_what_was_read(train_config.task)
        objective = objective_of(trained, train_config, group)
        prediction = _Prediction(group, objective, data, train_config.settings)
        carried = _carried_by(data, total)

        with writing(out):
            output = (
                _Output(held.enter_context(target.replacing()), form, total) if group.is_rank_zero else None
            )
        with Progress(0, prediction.batches) as progress, closing(prediction.rounds(form, carried)) as rounds:
            for batches in rounds:
                if output:
                    with writing(out):
                        output.add(batches)
                    progress.show(output.batches, {"rows": output.rows})
        if output and total is None and not output.rows:
            raise OnwardError(f"The input {source} is empty.")
        with writing(out):
            held.close()
    if output:
        say(f"Wrote {output.rows} {'row' if output.rows == 1 else 'rows'} to {out}.")


def _carried_by(data: Any, total: int | None) -> _Columns:
    """The columns that the data set asks to have written beside its predictions, such as ids."""
    carried = getattr(data, "carried", None)
    if not isinstance(carried, Mapping):  # a data set may use the name for something else
        return {}
    if any(_length(column) != total for column in carried.values()):
        raise OnwardError(f"Each column of {type(data).__name__}.carried must have one entry per example.")
    return carried


def _require_input(source: Path, out: str) -> None:
    if not os.path.exists(source):
        raise OnwardError(
            f"{source} does not exist. Give a local path: a relative one starts from {Path.cwd()}."
        )
    if real_location(source) == real_location(out):
        raise OnwardError(f"--out is the input, {source}, which would be lost. Choose another name.")


def _require_unread(out: str, task: Task) -> None:
    """Refuse an output that is one of the task's files: earlier predictions may have become its data."""
    for key, paths in task_paths(task).items():
        if os.path.exists(real_location(out)) and real_location(out) in map(real_location, paths):
            raise OnwardError(f"--out is {out}, the run's {key}, which would be lost. Choose another name.")


class _Prediction(Evaluation):
    """Runs the task's `predict` on the batches that an evaluation would score."""

    @property
    def batches(self) -> int | None:
        return None if self._order is None else len(self._batches)

    def rounds(self, form: Format, carried: _Columns) -> Generator[list[_Predicted], None, None]:
        """Yield each round's predictions: those of all ranks on rank 0, and none on the others."""
        with self._own_batches() as own_batches:
            for own_batch in own_batches:
                own = self._group.on_each("a prediction", partial(self._predict, form, carried, *own_batch))
                yield list(filter(None, self._group.collect(own)))

    def _predict(
        self, form: Format, carried: _Columns, number: int, examples: int, batch: Any
    ) -> _Predicted | None:
        if not examples:
            return None
        objective = self._objective
        seeds.seed_globals(self._settings.seed, "predict", number)
        with autocast(objective.device, objective.precision):
            columns = objective.task.predict(objective.model, to_device(batch, objective.device))
        found = (
            {name: _length(column) for name, column in columns.items()}
            if isinstance(columns, Mapping)
            else {}
        )
        if set(found.values()) != {examples}:
            raise OnwardError(
                f"{type(objective.task).__name__}.predict() gave {found or type(columns).__name__} for "
                f"{examples} examples. Return a dict of columns, each with one entry per example."
            )
        first = number * (self._batch_size or 1)
        places = range(first, first + examples) if self._order is None else self._batches[number]
        named = {str(name): column for name, column in columns.items()}
        # Last, since some formats hold only the first column.
        for name, column in carried.items():
            named[f"input/{name}" if name in named else str(name)] = [column[place] for place in places]
        return _Predicted(list(named), dict(zip(places, form.lines(named), strict=True)))


def _length(column: Any) -> int | str:
    is_sequence = isinstance(column, Sized) and not isinstance(column, str | bytes | Mapping)
    return len(column) if is_sequence and getattr(column, "ndim", 1) > 0 else f"one {type(column).__name__}"


class _Output:
    """Writes rows in the input's order, holding back those that arrive early."""

    def __init__(self, file: IO[bytes], form: Format, total: int | None) -> None:
        self._file = file
        self._total = total
        self._form = form
        self._names: list[str] = []
        self._early: dict[int, bytes] = {}
        self._written = 0
        self.batches = 0

    @property
    def rows(self) -> int:
        return self._written + len(self._early)

    def add(self, batches: list[_Predicted]) -> None:
        for names, lines in batches:
            if not self._names:
                self._names = names
                self._file.write(self._form.header(names, self._total))
            if names != self._names:
                raise OnwardError(
                    f"predict() gave the columns {self._names} and then {names}. Give the same each time."
                )
            self._early |= lines
            self.batches += 1
        while self._written in self._early:
            self._file.write(self._form.stored(self._early.pop(self._written)))
            self._written += 1
