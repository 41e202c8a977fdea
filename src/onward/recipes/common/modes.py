"""A recipe with several modes: one set of settings, and a task for each mode."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from onward.trainer.task import Loss, Task, defaults_of
from onward.trainer.vocabulary import Vocabulary


class ByMode(Task):
    """Leaves all the work to the task that `_choose_mode` returns."""

    @abstractmethod
    def _choose_mode(self) -> Task: ...

    @cached_property
    def _mode(self) -> Task:
        return self._choose_mode()

    def defaults(self) -> Mapping[str, Any]:
        return defaults_of(self._mode)

    def model(self) -> nn.Module:
        return self._mode.model()

    def data(self, split: str) -> Any:
        return self._mode.data(split)

    def loss(self, model: Any, batch: Any) -> Tensor | Loss:
        return self._mode.loss(model, batch)

    def collate(self, examples: list[Any]) -> Any:
        return self._mode.collate(examples)

    def lengths(self, dataset: Any) -> Sequence[int] | None:
        return self._mode.lengths(dataset)

    def counts(self, batch: Any) -> Mapping[str, int | Tensor]:
        return self._mode.counts(batch)

    def metrics(self, outputs: Mapping[str, Any]) -> Mapping[str, float | str]:
        return self._mode.metrics(outputs)

    def summary(self) -> str:
        return self._mode.summary()

    def vocabularies(self, model: Any) -> Sequence[Vocabulary]:
        return self._mode.vocabularies(model)

    def data_faults(self) -> Sequence[str]:
        return self._mode.data_faults()

    def initialize(self, model: Any, batch: Any) -> None:
        self._mode.initialize(model, batch)

    def sample(self, model: Any) -> Mapping[str, Tensor | str | Sequence[str]]:
        return self._mode.sample(model)

    def inputs(self, path: Path) -> Any:
        return self._mode.inputs(Path(path))

    def predict(self, model: Any, batch: Any) -> Mapping[str, Tensor | Sequence[Any]]:
        return self._mode.predict(model, batch)

    def reopen(self, folder: Path) -> None:
        self._mode.reopen(folder)

    def export(self, folder: Path) -> None:
        self._mode.export(folder)
