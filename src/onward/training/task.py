"""What the trainer asks of a task. The built-in recipes use this interface and nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.data import default_collate


@dataclass
class Loss:
    """A slice's loss as named sums.

    The trainer divides each term by its count over the whole step (`Task.counts`, else the number of
    examples) and minimises the total. `log` holds means over the slice's examples. `outputs` holds one
    entry per example; validation joins them over the split and hands them to `Task.metrics`.
    """

    terms: Mapping[str, Tensor]
    log: Mapping[str, Tensor | float] = field(default_factory=dict)
    outputs: Mapping[str, Tensor | list[Any]] = field(default_factory=dict)


class Task(ABC):
    """A model, its data and its loss. Subclass it as a dataclass: the fields are the `task.*` settings.

    A field of type `Path` is stored resolved and may change on resume, since data is known by its
    content. Any other field is part of the run's identity, unless its metadata has `operational: True`.
    A setting that shares its name with a method, such as `task.model`, is a field of another name with
    `setting: "model"` in its metadata.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Trainer settings that suit the task, such as `{"batch_size": 64}`. The user's own win."""

    @abstractmethod
    def model(self) -> nn.Module:
        """Build the model on the CPU. Several models go in an `nn.ModuleDict`."""

    @abstractmethod
    def data(self, split: str) -> Any:
        """The data set for "train", "valid" or "test", or None where there is none."""

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> Tensor | Loss:
        """The mean loss over the batch's examples, or a `Loss` of sums."""

    def collate(self, examples: list[Any]) -> Any:
        """Join examples into a batch. Runs in a loader worker when there are any."""
        return default_collate(examples)

    def lengths(self, dataset: Any) -> Sequence[int] | None:
        """Each example's length. With lengths, a batch holds examples of like length."""
        return None

    def counts(self, batch: Any) -> Mapping[str, int | Tensor]:
        """How many items (tokens, masked cells) each loss term sums over in this batch."""
        return {}

    def metrics(self, outputs: Mapping[str, Any]) -> Mapping[str, float]:
        """Scores of a whole split, from the joined `Loss.outputs`."""
        return {}

    def export(self, folder: Path) -> None:  # noqa: B027
        """Write what is needed beside the weights to use the model: a vocabulary, a config.

        Called when a run starts. The files stay in the run folder, and `onward export` copies them.
        """
