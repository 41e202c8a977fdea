"""Divides a run into phases, each with its own learning rate, frozen parameters and task settings.

The phase is a function of the step or the epoch, so a resume lands in the right one with nothing stored.
"""

import dataclasses
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from torch import nn

from onward import seeds
from onward.data.plan import fingerprint, rows_of
from onward.errors import OnwardError
from onward.trainer.config.setting_types import Number, Patterns, Positive, Section
from onward.trainer.config.task_fields import checked_changes, names_files
from onward.trainer.patterns import matching
from onward.trainer.task import Task, exported_files


class PhaseSettings(Section):
    """One of `phases`. What it does not set is as at the top level, whatever the phase before it set."""

    steps: Positive | None = None
    """The length of a [phase](trainer.md#phases)."""
    epochs: Positive | None = None
    """The same in epochs. All phases use one unit."""
    lr: Number | None = None
    """In place of `optimizer.lr`; the schedule still applies."""
    freeze: Patterns | None = None
    """In place of `freeze`."""
    task: dict[str, Any] = {}
    """Task settings, such as `{noise: 0.1}`."""


def length_of(phases: Sequence[PhaseSettings]) -> tuple[str, int | None]:
    """Return the unit that the phases are counted in, and their total length unless the last is open."""
    unit = "epochs" if any(phase.epochs for phase in phases) else "steps"
    lengths = [getattr(phase, unit) for phase in phases]
    if not all(lengths[:-1]) or (unit == "epochs" and any(phase.steps for phase in phases)):
        raise OnwardError(
            "Give every phase its steps, or every phase its epochs. Only the last may have neither."
        )
    return unit, sum(lengths) if lengths and lengths[-1] else None


class Phases:
    """Finds the current phase, and applies its settings to the task."""

    def __init__(self, phases: Sequence[PhaseSettings], task: Task) -> None:
        self.all = list(phases) or [PhaseSettings()]
        self._unit = length_of(phases)[0]
        self._ends = list(accumulate(getattr(phase, self._unit) for phase in self.all[:-1]))
        self._task = task
        self.changes = [checked_changes(task, phase.task) for phase in self.all]
        self._unchanged = {name: getattr(task, name) for changes in self.changes for name in changes}

    def number(self) -> int:
        """Return the number, from 0, of the phase that `onward.now()` lies in."""
        return bisect_right(self._ends, seeds.now().epoch if self._unit == "epochs" else seeds.now().step)

    def first_unreached(self, steps: int | None, epochs: int | None) -> int | None:
        """Return the number, from 1, of the first phase that a run of this length never reaches."""
        length = epochs if self._unit == "epochs" else steps
        return next(
            (n for n, end in enumerate(self._ends, start=2) if length is not None and end >= length), None
        )

    def enter(self) -> int:
        number = self.number()
        vars(self._task).update(self._unchanged | self.changes[number])
        return number

    @contextmanager
    def applying(self, number: int) -> Iterator[None]:
        vars(self._task).update(self.changes[number])
        try:
            yield
        finally:
            self.leave()

    def leave(self) -> None:
        """Restore the task's own settings. Scores are taken with them, so that all phases compare."""
        vars(self._task).update(self._unchanged)

    def around(self, collate: Callable[[list[Any]], Any] | None) -> Callable[[list[Any]], Any] | None:
        """Wrap `collate` to enter its batch's phase, since a worker runs ahead with a copy of the task."""
        if collate is None or not self._unchanged:
            return collate
        return lambda examples: (self.enter(), collate(examples))[1]

    def data_now(self, training_data: Any) -> Any:
        """Return the data set that the current phase reads."""
        is_phased = isinstance(training_data, _PhasedData)
        return training_data.datasets[self.number()] if is_phased else training_data

    def training_data(self, first: Any, data_of: Callable[[Task], Any]) -> Any:
        if not self._unchanged:
            return first
        task: Any = self._task
        copies = [dataclasses.replace(task, **changes) if changes else None for changes in self.changes]
        datasets = [data_of(copy) if copy else first for copy in copies]
        for copy, changes in zip(copies, self.changes, strict=True):
            if copy and names_files(task, changes) and exported_files(copy) != exported_files(task):
                raise OnwardError(
                    "A phase's files give the task another vocabulary or other classes than the model is "
                    "built for. Fix those with a setting of the task, or start a new run with init.from."
                )
        if any(len(dataset) != len(first) for dataset in datasets):
            raise OnwardError(
                "A phase changes the number of training examples. Keep it, or start a new run with init.from."
            )
        return _PhasedData(self, datasets)


class _PhasedData:
    """Reads each example from the data set of the phase that its batch lies in."""

    def __init__(self, phases: Phases, datasets: list[Any]) -> None:
        self._phases = phases
        self.datasets = datasets
        self.fingerprint = ", ".join(dict.fromkeys(map(fingerprint, datasets)))

    def __len__(self) -> int:
        return len(self.datasets[0])

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> Any:
        return rows_of(self.datasets[self._phases.enter()], indices)


class Freezer:
    """Freezes each phase's parameters.

    A module that is frozen whole is also put in eval mode, which stops its dropout and its running
    statistics.
    """

    def __init__(self, model: nn.Module, freeze: list[str], phases: Phases) -> None:
        self._model = model
        named = dict(model.named_parameters(remove_duplicate=False))
        self._trainable = {name for name, parameter in named.items() if parameter.requires_grad}
        self._frozen = []
        for phase in phases.all:
            patterns = freeze if phase.freeze is None else phase.freeze
            chosen = {named[name] for name in matching("freeze", patterns, named)}
            self._frozen.append({name for name, parameter in named.items() if parameter in chosen})
            if self._trainable and self._trainable <= self._frozen[-1]:
                raise OnwardError(f"freeze has {patterns}, which leaves nothing to train. Narrow it.")
        self.ever_trained = self._trainable - set.intersection(*self._frozen)
        self._applied: int | None = None

    def resume(self, phase: int, has_changed: bool) -> None:
        """Skip the next `apply` unless settings changed: the checkpoint restored the modes and flags."""
        self._applied = None if has_changed else phase

    def apply(self, phase: int) -> None:
        if phase == self._applied:
            return
        self._applied, frozen = phase, self._frozen[phase]
        self._model.train()
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            parameter.requires_grad = name in self._trainable and name not in frozen
        for prefix, module in self._model.named_modules() if frozen else ():
            names = [name for name, _ in module.named_parameters(prefix)]
            if names and frozen.issuperset(names):
                module.eval()
