"""A recipe with several modes: one set of settings, and a task for each mode."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from onward import Task


class ByMode(Task):
    """Forward every public method of `Task` to the task that `_choose_mode` returns.

    That task's `defaults` must be a method. A base class that comes before this one keeps its own methods.
    """

    @abstractmethod
    def _choose_mode(self) -> Task: ...

    @cached_property
    def _mode(self) -> Task:
        return self._choose_mode()

    def inputs(self, path: Path) -> Any:
        return self._mode.inputs(Path(path))


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: ByMode, *arguments: Any, **options: Any) -> Any:
        return getattr(self._mode, name)(*arguments, **options)

    method.__name__ = name  # a bound method is pickled by its name, as `collate` is for loader workers
    return method


for _name in vars(Task).keys() - vars(ByMode).keys():
    if not _name.startswith("_"):
        setattr(ByMode, _name, _forwarded(_name))
