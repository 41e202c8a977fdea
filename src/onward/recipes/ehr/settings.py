"""The `ehr` recipe's settings. `init.yaml` says what each does."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from onward.recipes.tables.settings import READING, Column, TableSettings

Size = Annotated[int, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


@dataclass
class EhrSettings(TableSettings):
    train: Path
    valid: Path | None = None
    test: Path | None = None
    held_out: tuple[Share, Share] | None = None
    subset: Size | None = None

    patient: Column | None = field(default=None, metadata=READING)
    code: Column | list[Column] | None = field(default=None, metadata=READING)
    date: Column | None = field(default=None, metadata=READING)
    discharge: Column | None = field(default=None, metadata=READING)
    visit: Column | None = field(default=None, metadata=READING)
    order: Column | list[Column] | None = field(default=None, metadata=READING)
    date_format: str | None = field(default=None, metadata=READING)
    admissions: Path | None = None
    types: Path | None = None

    layers: Size | None = None
    heads: Size | None = None
    width: Size | None = None
    feed_forward: Size | None = None
    dropout: Share = 0.1
    max_length: Size | None = None

    mask_rate: Annotated[float, Field(gt=0, le=1)] = 0.15
    redraw_masks: Annotated[int, Field(ge=0)] = 1
    long_stay: Annotated[int, Field(ge=0)] | None = 7

    # Text, since it may be in a bucket. The data's fingerprint covers its vocabulary.
    pretrained: str | None = field(default=None, metadata={"operational": True})
    outcome: Annotated[list[str], BeforeValidator(listed)] = field(default_factory=list)
    labels: Path | None = None
    label: Column = field(default="label", metadata=READING)
