"""The `spectrogram` recipe's settings, and those of them that a model keeps for good."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from onward import OnwardError
from onward.recipes.common.folders import Files, files_of
from onward.recipes.common.settings import FREE, Count, Finite, NotNegative, Rate, unused_if
from onward.recipes.common.stratified import Seed
from onward.recipes.common.summaries import Checked
from onward.recipes.common.tables import TableSettings
from onward.toolkit import Listed, Word

Positive = Annotated[Finite, Field(gt=0)]
Whole = Annotated[int, Field(ge=0)]
Transform = Annotated[Literal["stft", "superlet"], Word]
Zscore = Annotated[Literal["window", "training"], Word]
Order = Annotated[float, Field(ge=1, le=100)]

WINDOW = 5.0  # seconds

_TRIMS = {"stft": 10, "superlet": 5}
_PAPERS_RATE = 2048
_HOPS_IN_SEGMENT = 8
_LEAST_HOP = 10  # whose segment of 80 samples still has the paper's 40 bins
_FEWEST_FRAMES = 40


class Design(BaseModel):
    """What fine-tuning takes over from pre-training. Each is a setting, whose null means this default."""

    rate: Positive
    transform: Transform = "stft"
    segment: Count = 400
    hop: Count = 50
    bins: Count = 40
    max_frequency: Positive = 200.0
    orders: tuple[Order, Order] = (3, 30)
    trim: Whole | None = None
    zscore: Zscore = "window"
    layers: Count = 6
    width: Count = 768
    heads: Count = 12
    feed_forward: Count = 3072

    @property
    def trimmed(self) -> int:
        return _TRIMS[self.transform] if self.trim is None else self.trim

    def fitted(self, window: float) -> Self:
        """Scale the transform's sizes that were not given from the paper's rate to this rate and window."""
        length, given = round(window * self.rate), self.model_fields_set
        usual_hop = Design.model_fields["hop"].default
        hop = max(_LEAST_HOP, round(usual_hop * self.rate / _PAPERS_RATE))
        hop = max(1, min(hop, length // _FEWEST_FRAMES))
        sizes: dict[str, float] = {"hop": hop}
        if self.transform == "superlet":
            sizes["max_frequency"] = min(self.max_frequency, self.rate / 2)
        else:
            needs = [self.hop * ("hop" in given), 2 * (self.bins - 1) * ("bins" in given)]
            sizes["segment"] = segment = max(_HOPS_IN_SEGMENT * hop, *needs)
            sizes["bins"] = min(self.bins, segment // 2 + 1)
        if (most := length // (self.hop if "hop" in given else hop) // 4) < self.trimmed:
            sizes["trim"] = most
        return self.model_copy(update={name: size for name, size in sizes.items() if name not in given})

    def check(self) -> None:
        if self.width % self.heads:
            raise OnwardError(f"task.width ({self.width}) must be a multiple of task.heads ({self.heads}).")
        if self.transform == "stft" and (self.bins > self.segment // 2 + 1 or self.hop > self.segment):
            raise OnwardError(
                f"task.segment is {self.segment} samples, which allows up to {self.segment // 2 + 1} for "
                f"task.bins and {self.segment} for task.hop. Lower them, or raise it."
            )
        if self.transform == "superlet" and self.max_frequency > self.rate / 2:
            raise OnwardError(
                f"At {self.rate:g} Hz, task.max_frequency can be at most {self.rate / 2:g}. Lower it."
            )
        if self.orders[0] > self.orders[1]:
            raise OnwardError("task.orders should be the lowest order and then the highest.")


class Facts(BaseModel):
    """What is stored with the weights."""

    design: Design
    means: list[float] = []
    stds: list[float] = []
    """Of each frequency's log-magnitude in the training data, with `zscore: training`."""
    classes: list[str] = []
    learnt_from: list[str] = []
    """A hash of each training recording, to tell when one is scored later."""
    learnt_until: dict[str, float] = {}
    """By the same hash, the share of each recording that was trained on, where it was split by time."""
    window: Positive | None = None
    """In seconds, if the recordings were too short for the usual one."""
    inherited: str = ""
    """A hash of the means, if they were read. Measured ones may differ in their last digits elsewhere."""

    @model_validator(mode="after")
    def _fits_its_design(self) -> Self:
        if {len(self.means), len(self.stds)} != {self.design.bins if self.design.zscore == "training" else 0}:
            raise ValueError("There should be a mean and a deviation for each frequency.")
        return self


@dataclass
class SpectrogramSettings(Checked, TableSettings):
    """The `task.*` settings of the `spectrogram` recipe."""

    train: Files
    valid: Files | None = None
    test: Files | None = None
    mode: Annotated[Literal["pretrain", "finetune"], Word] = "pretrain"
    valid_size: NotNegative = 0.1
    test_size: NotNegative = 0.1
    train_size: Count | None = None
    train_seed: Seed | None = None

    rate: Positive | None = None
    channels: Annotated[list[str], Listed] = field(default_factory=list)
    line_frequency: Annotated[Finite, Field(ge=1)] | None = None
    reference: Annotated[Literal["average", "neighbours"], Word] | None = None
    window: Annotated[Positive, Field(le=10**6)] = WINDOW
    stride: Annotated[Positive, Field(le=10**9)] | None = None

    transform: Transform | None = None
    # The data's fingerprint holds a run to the sizes that this comes to.
    segment: Count | Annotated[Literal["auto"], Word] | None = field(default="auto", metadata=FREE)
    hop: Count | None = None
    bins: Count | None = None
    max_frequency: Positive | None = None
    orders: tuple[Order, Order] | None = None
    trim: Whole | None = None
    zscore: Zscore | None = None

    pretrained: Path | None = None
    layers: Count | None = None
    width: Count | None = None
    heads: Count | None = None
    feed_forward: Count | None = None
    dropout: Rate = 0.1
    pool: Count | None = 10

    mask_rate: Annotated[float, Field(gt=0, le=1)] = 0.05
    content_weight: NotNegative = 2.0

    annotations: bool = False
    events: Path | None = None
    classes: dict[str, Annotated[list[str], Listed]] | None = None
    per_class: bool = False
    at_events: bool = field(default=False, metadata=FREE)
    embeddings: bool = field(default=False, metadata=FREE)

    def __post_init__(self) -> None:
        if not files_of(self, "train"):
            raise OnwardError("task.train is an empty list. Name a recording, or a folder of them.")

    def unused_fields(self) -> dict[str, str]:
        is_pretraining, is_superlet = self.mode == "pretrain", self.transform == "superlet"
        is_stft = not (is_superlet or self.pretrained)  # a pre-trained model may have either transform
        has_events = self.events or self.annotations
        return (
            unused_if(self.valid, ["valid_size"], "task.valid names the recordings")
            | unused_if(self.test, ["test_size"], "task.test names the recordings")
            | unused_if(not self.train_size, ["train_seed"], "task.train_size is not set")
            | unused_if(is_pretraining, ["classes", "per_class"], "task.mode is pretrain")
            | unused_if(is_pretraining, ["embeddings"], "task.mode is pretrain, which always predicts them")
            | unused_if(not is_pretraining, ["mask_rate", "content_weight"], "task.mode is finetune")
            | unused_if(is_superlet, ["segment"], "task.transform is superlet")
            | unused_if(is_stft, ["orders", "max_frequency"], "task.transform is stft")
            | unused_if(not has_events, ["at_events"], "neither task.events nor task.annotations is set")
            | unused_if(self.events, ["annotations"], "task.events lists the events")
            | unused_if(not self.events, ["header", "separator", "quoted", "sheet"], "task.events is not set")
            | unused_if(self.at_events, ["stride"], "task.at_events centres every window on an event")
        )

    @property
    def given_design(self) -> dict[str, object]:
        values = {name: getattr(self, name) for name in Design.model_fields}
        return {name: value for name, value in values.items() if value not in (None, "auto")}
