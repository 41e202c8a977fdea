"""The `glow` recipe's settings, and which of them go together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from onward import OnwardError
from onward.recipes.common.folders import Files, files_of
from onward.recipes.common.settings import FREE, Count, NotNegative, unused_if
from onward.recipes.common.summaries import Checked
from onward.toolkit import Listed, Word

Mixing = Literal["convolution", "lu", "reverse", "shuffle"]

_USUAL_LEVELS = 3
_ONLY_IN = {
    "paired": ("latent_loss", "latent_weight", "bits_weight", "side"),
    "conditional": ("observed_weight", "label_loss", "temperature"),
}
_FOR_LABELS = ("label_weight", "label_loss", "input_labels")
_LABEL_LOSSES = {"class": ("softmax", "sigmoid"), "number": ("l2", "l1")}
_ACTIONS = {
    "single": ("encode", "decode", "sample"),
    "paired": ("translate", "encode", "decode", "sample"),
    "conditional": ("translate",),
}


@dataclass
class GlowSettings(Checked):
    """The `task.*` settings of the `glow` recipe."""

    train: Files
    valid: Files | None = None
    test: Files | None = None
    mode: Annotated[Literal["single", "paired", "conditional"], Word] = "single"
    valid_size: NotNegative = 0.1
    size: Annotated[int, Field(gt=0, le=8192)] | None = None
    colour: bool | None = None
    volumes: bool = False
    bits: Annotated[int, Field(ge=1, le=8)] = 8
    augment: Annotated[Literal["none", "shift", "affine"], Word] = "none"

    levels: Annotated[int, Field(gt=0, le=12)] | None = None
    depth: Count | list[Count] = 32
    width: Count = 512
    mixing: Annotated[Mixing, Word] = "convolution"
    coupling: Annotated[Literal["affine", "additive"], Word] = "affine"
    learn_top: bool = True
    logit: Annotated[float, Field(ge=1e-6, lt=0.5)] | None = None

    condition: Annotated[Literal["class", "number"], Word] | None = None
    label_weight: NotNegative = 0.01
    label_loss: Annotated[Literal["softmax", "sigmoid", "l2", "l1"], Word] | None = None
    observed_weight: NotNegative = 0.001
    latent_loss: Annotated[Literal["top", "all", "l1", "l2"], Word] = "top"
    latent_weight: NotNegative = 1.0
    bits_weight: NotNegative = 1.0

    temperatures: Annotated[list[NotNegative], Listed] = field(
        default_factory=lambda: [0, 0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 1], metadata=FREE
    )
    action: Annotated[Literal["encode", "decode", "sample", "translate"], Word] | None = field(
        default=None, metadata=FREE
    )
    side: Annotated[Literal["a", "b"], Word] = field(default="a", metadata=FREE)
    temperature: NotNegative = field(default=0.0, metadata=FREE)
    input_labels: Path | None = None
    encoding: str = field(default="utf-8", metadata=FREE)

    def __post_init__(self) -> None:
        if self.volumes and self.augment != "none":
            raise OnwardError("task.augment is for images, and task.volumes is true. Leave it out.")
        if self.condition and (self.mode == "paired" or (self.mode, self.condition) == ("single", "number")):
            raise OnwardError(
                f"task.condition={self.condition} does not go with task.mode={self.mode}. Leave it out."
            )
        if self.condition and self.label_loss not in (None, *(fitting := _LABEL_LOSSES[self.condition])):
            raise OnwardError(
                f"With task.condition={self.condition}, task.label_loss is {' or '.join(fitting)}."
            )
        if self.action not in (None, *_ACTIONS[self.mode]):
            raise OnwardError(
                f"With task.mode={self.mode}, task.action is one of: {', '.join(_ACTIONS[self.mode])}."
            )
        if isinstance(self.depth, list) and self.levels is None:
            self.levels = len(self.depth) or None
        if isinstance(self.depth, list) and len(self.depth) != self.levels:
            raise OnwardError(f"task.depth lists {len(self.depth)} levels, and task.levels is {self.levels}.")
        for split in ("train", "valid", "test"):
            if not (count := len(files_of(self, split))) and split != "train":
                continue
            if count not in (self.domains, self.domains + bool(self.condition)):
                shape = {"single": "IMAGES", "paired": "A,B", "conditional": "OBSERVED,TARGET"}[self.mode]
                labels = f" or [{shape},LABELS]" if self.condition else ""
                raise OnwardError(f"With these settings, task.{split} should be [{shape}]{labels}.")

    def fit_levels(self, sides: Sequence[int]) -> int:
        """Give `levels` a value if it has none. Each level halves the sides."""
        if self.levels is None:
            fitting = (n for n in range(_USUAL_LEVELS, 0, -1) if not any(side % 2**n for side in sides))
            self.levels = next(fitting, 1)
        return self.levels

    def unused_fields(self) -> dict[str, str]:
        unused = {
            name: f"task.mode is {self.mode}, not {mode}"
            for mode, names in _ONLY_IN.items()
            for name in names
            if mode != self.mode
        }
        if self.valid:
            unused["valid_size"] = "task.valid names the validation images"
        if self.mode == "conditional":
            unused["learn_top"] = "task.mode is conditional, whose priors come from the observed image"
        if self.mode == "conditional" and not self.condition:
            unused["encoding"] = "task.mode is conditional and task.condition is not set, so no text is read"
        if self.chosen_action in ("decode", "sample"):
            unused["input_labels"] = f"task.action is {self.chosen_action}, which reads no images"
        return (
            unused_if(not self.condition, _FOR_LABELS, "task.condition is not set")
            | unused_if(self.volumes, ["size", "colour"], "it is for images, and task.volumes is true")
            | unused
        )

    @property
    def domains(self) -> int:
        return 1 if self.mode == "single" else 2

    @property
    def depths(self) -> list[int]:
        return self.depth if isinstance(self.depth, list) else [self.depth] * (self.levels or _USUAL_LEVELS)

    @property
    def chosen_action(self) -> str:
        return self.action or _ACTIONS[self.mode][0]

    @property
    def chosen_label_loss(self) -> str:
        return self.label_loss or _LABEL_LOSSES[self.condition or "class"][0]
