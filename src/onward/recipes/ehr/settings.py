"""The `ehr` recipe's settings. `init.yaml` says what each does."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from onward import OnwardError
from onward.recipes.common.settings import FREE, Count, Rate, listed
from onward.recipes.common.stratified import Seed
from onward.recipes.common.summaries import Checked
from onward.recipes.common.tables import Column, TableSettings
from onward.toolkit import Word

SPLITS = ("train", "valid", "test")


@dataclass
class EhrSettings(Checked, TableSettings):
    """The `task.*` settings of the `ehr` recipe."""

    train: Path
    valid: Path | None = None
    test: Path | None = None
    held_out: tuple[Rate, Rate] | None = None
    train_size: Count | None = None
    train_seed: Seed = 0
    subset: Count | None = None

    patient: Column | None = field(default=None, metadata=FREE)
    code: Column | list[Column] | None = field(default=None, metadata=FREE)
    date: Column | None = field(default=None, metadata=FREE)
    discharge: Column | None = field(default=None, metadata=FREE)
    visit: Column | None = field(default=None, metadata=FREE)
    order: Column | list[Column] | None = field(default=None, metadata=FREE)
    date_format: str | None = field(default=None, metadata=FREE)
    admissions: Path | None = None
    types: Path | None = None

    layers: Count | None = None
    heads: Count | None = None
    width: Count | None = None
    feed_forward: Count | None = None
    dropout: Rate = 0.1
    max_length: Count | None = None

    mask_rate: Annotated[float, Field(gt=0, le=1)] = 0.15
    redraw_masks: Annotated[int, Field(ge=0)] = 1
    long_stay: Annotated[int, Field(ge=0)] | None = 7

    # Text, since it may be in a bucket. The data's fingerprint covers its vocabulary and sizes.
    pretrained: str | None = field(default=None, metadata=FREE)
    head: Annotated[Literal["first_code", "next_visit"], Word] = "first_code"
    outcome: Annotated[list[str], BeforeValidator(listed)] = field(default_factory=list)
    labels: Path | None = None
    label: Column = field(default="label", metadata=FREE)

    def __post_init__(self) -> None:
        if any(isinstance(code, float) for code in listed(self.outcome)):
            raise OnwardError("task.outcome holds a float, in which 250.00 is 250.0. Put codes in quotes.")
        self.outcome = [str(code) for code in listed(self.outcome)]
        if self.outcome and self.labels:
            raise OnwardError("task.outcome and task.labels both say what to predict. Set one to null.")
        if self.held_out and (self.valid or self.test):
            raise OnwardError(
                "task.held_out splits task.train, but there are other files too. Set it to null."
            )
        if self.held_out and sum(self.held_out) >= 1:
            raise OnwardError(
                "task.held_out leaves no patient to train on. Give shares that add up to under 1."
            )
        if self.pretrained and "://" not in str(self.pretrained):
            self.pretrained = os.path.abspath(os.path.expanduser(self.pretrained))

    @property
    def split_files(self) -> dict[str, Path]:
        return {split: Path(path) for split in SPLITS if (path := getattr(self, split))}
