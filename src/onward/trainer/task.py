"""What the trainer asks of a task. The built-in recipes use this interface and nothing else."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.data import default_collate

from onward.errors import OnwardError
from onward.metrics.progress import printable, say
from onward.run.callback import Callback
from onward.trainer.vocabulary import Vocabulary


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

    defaults: ClassVar[Any] = {}
    """Trainer settings that suit the task, such as `{"batch_size": 64}`. The user's own win.

    Where they depend on the task's fields, make it a method that returns them.
    """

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

    def metrics(self, outputs: Mapping[str, Any]) -> Mapping[str, float | str]:
        """Scores of a whole split, from the joined `Loss.outputs`."""
        return {}

    def summary(self) -> str:
        """What `data` or `inputs` has read so far: files, columns, counts, an example, what was passed over.

        Printed before training, scoring or predicting begins.
        """
        return ""

    def data_faults(self) -> Sequence[str]:
        """What makes the data read so far unfit to learn from or to score, each with its cure.

        They refuse a new run and new inputs. A run under way goes on with a warning, since its data is fixed.
        """
        return ()

    def unused_fields(self) -> Mapping[str, str]:
        """The fields that have no effect as the others are set, each with the reason ("mode is pretrain").

        A new run that gives one of them anything but its default is refused. A key may also name one of
        the trainer's settings.
        """
        return {}

    def vocabularies(self, model: Any) -> Sequence[Vocabulary]:
        """The parts of the model that have a row for each token or class, and how to find the rows' names.

        A warm start refuses to fill them from a source whose ids stand for something else.
        """
        return ()

    def callbacks(self) -> Sequence[Callback]:
        """Callbacks to run along with training. Called at each start, after `model`."""
        return ()

    def initialize(self, model: Any, batch: Any) -> None:  # noqa: B027
        """Set first weights from the first batch. Called once, for a new run, and never on resume."""

    def sample(self, model: Any) -> Mapping[str, Tensor | str | Sequence[str]]:
        """Something to look at, by name: text, or images of shape ([N,] C, H, W) with values from 0 to 1."""
        return {}

    def inputs(self, path: Path) -> Any:
        """The data set of examples to predict for, in the file's order. It is collated like any other."""
        raise OnwardError(
            f"{type(self).__name__} cannot predict. Give it the methods inputs() and predict()."
        )

    def predict(self, model: Any, batch: Any) -> Mapping[str, Tensor | Sequence[Any]]:
        """The columns of the output, each with one entry per example."""
        raise OnwardError(
            f"{type(self).__name__} cannot predict. Give it the methods inputs() and predict()."
        )

    def reopen(self, folder: Path) -> None:  # noqa: B027
        """Read back what `export` wrote, so that a trained model can be used without the training data.

        Called before `model` by `onward eval`, `onward predict` and `onward.load`. The folder does not last.
        """

    def export(self, folder: Path) -> None:  # noqa: B027
        """Write what is needed beside the weights to use the model: a vocabulary, a config.

        Called when a run starts. The files stay in the run folder, and `onward export` copies them.
        """


def defaults_of(task: Task) -> Mapping[str, Any]:
    defaults: Mapping[str, Any] = task.defaults() if callable(task.defaults) else task.defaults
    return defaults


def say_what_was_read(task: Task) -> None:
    if lines := [*task.summary().splitlines(), *(f"Warning: {fault}" for fault in task.data_faults())]:
        say("\n".join(map(printable, lines)))


def refuse_data_faults(task: Task) -> None:
    if faults := task.data_faults():
        more = f" The data has {len(faults):,} faults, and this is the first." * (len(faults) > 1)
        raise OnwardError(printable(faults[0]) + more)


def exported_files(task: Task) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as directory:
        task.export(Path(directory))
        paths = [path for path in sorted(Path(directory).rglob("*")) if path.is_file()]
        return {str(path.relative_to(directory)): path.read_bytes() for path in paths}
