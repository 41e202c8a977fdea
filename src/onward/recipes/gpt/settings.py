"""The `gpt` recipe's settings, and which of them go together."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from onward import OnwardError
from onward.recipes.common.lora import Lora, checked_lora
from onward.recipes.common.settings import FREE, Count, NotNegative, Rate, held_out, listed, unused_if
from onward.recipes.common.summaries import Checked
from onward.recipes.common.tables import Column, TableSettings
from onward.toolkit import Word

Mode = Literal["language", "chat", "classification", "entailment", "similarity", "choice"]

_FROM_SCRATCH = ("layers", "width", "heads", "vocabulary")
_GENERATING = ("language", "chat")
_FOR_SAMPLES = ("prompts", "sample_length")
_FOR_TABLES = ("train_size", "header", "separator", "quoted", "sheet")
_FOR_HEADS = ("labels", "lm_weight", "per_class", "probabilities", "passes", "with_inputs")
_TEMPERATURE = 0.8


@dataclass
class GptSettings(Checked, TableSettings):
    """The `task.*` settings of the `gpt` recipe."""

    train: Path | list[Path]
    valid: Path | None = None
    test: Path | None = None
    mode: Annotated[Mode, Word] = "language"
    valid_size: NotNegative = 0.1
    train_size: Count | None = None

    pretrained: str | None = field(default=None, metadata={"setting": "model"})
    transfer: Annotated[int, Field(ge=-1)] | None = None
    layers: Count = 4
    width: Count = 256
    heads: Count = 4
    vocabulary: Annotated[int, Field(gt=256)] = 8192
    context: Annotated[int, Field(ge=6)] | None = None
    dropout: Rate | None = None
    lora: Lora = None

    prompts: list[str] | str = field(default="", metadata=FREE)
    sample_length: Count = field(default=100, metadata=FREE)
    temperature: Annotated[float, Field(ge=0, le=100)] | None = field(default=None, metadata=FREE)

    text: Column | list[Column] = field(default="text", metadata=FREE)
    choices: list[Column] = field(default_factory=list, metadata=FREE)
    label: Column = field(default="label", metadata=FREE)
    labels: Path | None = None
    delimiter: bool = False
    lm_weight: NotNegative = 0.5
    per_class: bool = False
    probabilities: bool = field(default=False, metadata=FREE)
    passes: Count | None = field(default=None, metadata=FREE)
    regression: bool | None = None
    with_inputs: bool = field(default=True, metadata=FREE)

    def __post_init__(self) -> None:
        if self.pretrained and Path(self.pretrained).is_dir():
            self.pretrained = str(Path(self.pretrained).absolute())
        self.lora = checked_lora(self.lora)
        if not self.pretrained and (self.lora or self.mode != "language"):
            cause = "task.lora is set" if self.mode == "language" else f"task.mode is {self.mode}"
            raise OnwardError(
                f"{cause}, which fine-tunes a language model. Name one with task.model: "
                "a name on the Hugging Face Hub, or a folder that `onward export` wrote."
            )
        if self.lora and self.transfer is not None:
            raise OnwardError("task.lora would freeze the blocks that task.transfer leaves random. Drop one.")
        if not self.pretrained and self.width % self.heads:
            raise OnwardError(f"task.width ({self.width}) must be a multiple of task.heads ({self.heads}).")
        # Not left to `unused_fields`: the data would be read in the wrong mode first, and be blamed.
        if self.choices and self.mode != "choice":
            raise OnwardError(f"task.choices would have no effect: task.mode is {self.mode}. Leave it out.")
        if self.regression and self.mode in (*_GENERATING, "choice"):
            raise OnwardError(
                f"task.regression does not go with task.mode={self.mode}. "
                "Choose classification for one text, or entailment or similarity for two."
            )
        if self.mode != "language" and len(self.training_files) > 1:
            raise OnwardError(f"task.train lists several files, and task.mode={self.mode} reads one.")
        if self.mode not in _GENERATING:
            self._check_columns()
        elif (self.text, self.label) != ("text", "label"):
            raise OnwardError(
                f"task.text and task.label would have no effect: task.mode is {self.mode}. "
                "Leave them out, or choose a mode that reads a table."
            )

    def unused_fields(self) -> dict[str, str]:
        mode = f"task.mode is {self.mode}"
        return (
            dict.fromkeys(_FOR_HEADS if self.mode in _GENERATING else _FOR_SAMPLES, mode)
            | unused_if(self.mode == "language", _FOR_TABLES, mode)
            | unused_if(
                self.mode not in _GENERATING and self.temperature != _TEMPERATURE, ["temperature"], mode
            )
            | unused_if(self.mode == "chat", ["compile"], "each slice of chats has a length of its own")
            | unused_if(self.mode != "classification", ["delimiter"], mode)
            | unused_if(self.regression, ["labels", "per_class", "probabilities"], "task.regression is true")
            | unused_if(self.pretrained, _FROM_SCRATCH, "task.model brings its own sizes")
            | unused_if(not self.pretrained, ["transfer"], "there is no task.model to take layers from")
            | unused_if(self.valid, ["valid_size"], "task.valid names the validation data")
        )

    @property
    def training_files(self) -> list[Path]:
        if not self.train:
            raise OnwardError("task.train is an empty list. Name one file at least.")
        return [Path(path) for path in listed(self.train)]

    @property
    def sampling_temperature(self) -> float:
        """An answer is by default the likeliest."""
        return _TEMPERATURE * (self.mode != "chat") if self.temperature is None else self.temperature

    @property
    def text_columns(self) -> list[Column]:
        return listed(self.text)

    @property
    def is_pair(self) -> bool:
        return self.mode in ("entailment", "similarity")

    def valid_count(self, total: int) -> int:
        """How many of the training data's rows or characters validate."""
        return 0 if self.valid else held_out(self.valid_size, total)

    def _check_columns(self) -> None:
        if not self.text_columns or (self.is_pair and len(self.text_columns) != 2):
            cure = "two columns: task.text=[FIRST,SECOND]" if self.is_pair else "one column at least"
            raise OnwardError(f"task.text is {self.text}, and task.mode={self.mode} needs {cure}.")
        if self.mode == "choice" and len(self.choices) < 2:
            raise OnwardError("task.mode=choice needs two columns or more: task.choices=[FIRST,SECOND].")
        if self.label in (*self.text_columns, *self.choices):
            raise OnwardError(
                f"task.label names the column {self.label!r}, which is also a text. Change one."
            )
