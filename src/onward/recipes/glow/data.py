"""The splits: aligned images of one domain or two, with their labels."""

import copy
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from torch import Tensor

from onward import OnwardError
from onward.recipes.common.cache import fingerprint
from onward.recipes.common.folders import natural_order
from onward.recipes.common.one_column import number_in
from onward.recipes.common.settings import Count, held_out
from onward.recipes.glow.images import Images, read_images
from onward.recipes.glow.labels import read_labels
from onward.recipes.glow.pixels import augmented
from onward.recipes.glow.settings import GlowSettings
from onward.toolkit import say, suggestion

_MOST_CLASSES = 100_000


class Aligned(NamedTuple):
    """The images of one domain or two, row for row, with their labels."""

    domains: list[Images]
    labels: list[str] | None
    labels_from: Path

    @classmethod
    def read(
        cls,
        paths: Sequence[Path],
        labels: Path | None,
        split: str,
        settings: GlowSettings,
        colours: Sequence[bool | None],
    ) -> Self:
        first, *others = domains = [
            read_images(path, split, settings, colour) for path, colour in zip(paths, colours, strict=True)
        ]
        for other in others:
            _require_aligned(first, other)
        found = None
        if settings.condition:
            found = read_labels(labels, split, len(first.pixels), settings) if labels else first.labels
        if found is not None and len(found) != len(first.pixels):
            raise OnwardError(
                f"{labels or first.path} has {len(found):,} labels for {len(first.pixels):,} images. "
                "Give one for each."
            )
        return cls(domains, found, labels or first.path)

    def required_labels(self, cure: str) -> list[str]:
        if self.labels is None:
            raise OnwardError(
                f"task.condition is set, and {self.domains[0].path} has no labels. Put each class in a "
                f"subfolder, or the labels in the .npz, or {cure}."
            )
        return self.labels


class Facts(BaseModel):
    """What the model takes from the training data."""

    shapes: Annotated[list[Annotated[list[Count], Field(min_length=3, max_length=4)]], Field(min_length=1)]
    """Each domain's channels and sides."""
    classes: list[str] = []
    mean: float = 0.0
    std: float = 1.0
    learnt_from: str = ""
    """The fingerprint of the training images."""

    @classmethod
    def of(cls, training: Aligned, settings: GlowSettings) -> Self:
        facts = cls(shapes=[list(images.pixels.shape[1:]) for images in training.domains])
        facts.learnt_from = training.domains[0].fingerprint
        sides = facts.shapes[0][1:]  # which the domains share
        levels = settings.fit_levels(sides)
        if any(side % 2**levels for side in sides):
            cure = "pad the volumes." if settings.volumes else "set task.size."
            raise OnwardError(
                f"{training.domains[0].path} has sides of {sides}, and "
                + (
                    f"{levels} levels need multiples of {2**levels}. Lower task.levels, or {cure}"
                    if levels > 1
                    else f"a flow needs even ones. To get those, {cure}"
                )
            )
        if settings.condition:
            labels = training.required_labels("list a file of labels last in task.train")
            if settings.condition == "number":
                numbers = _numbers(labels, training.labels_from)
                facts.mean, facts.std = float(numbers.mean()), float(numbers.std()) or 1.0
            elif not 2 <= len(classes := sorted(set(labels), key=natural_order)) <= _MOST_CLASSES:
                raise OnwardError(f"{training.labels_from} has {len(classes):,} classes. Check its labels.")
            else:
                facts.classes = classes
                _mention_twins(classes, training.labels_from)
        return facts

    def encoded(self, labels: list[str], source: object) -> Tensor:
        """Each class's number, or the standardised value."""
        if not self.classes:
            return torch.from_numpy((_numbers(labels, source) - self.mean) / self.std).float()
        ids = {name: number for number, name in enumerate(self.classes)}
        # A folder's name from macOS has its accents apart, and a typed one does not.
        ids = {unicodedata.normalize("NFC", name): number for name, number in ids.items()} | ids
        if (strange := next((label for label in labels if label not in ids), None)) is not None:
            raise OnwardError(
                f"{source}: the class {strange!r} is not in the training data. {suggestion(strange, ids)}"
            )
        return torch.tensor([ids[label] for label in labels])

    def require_shape(self, images: Images, domain: int) -> None:
        if (shape := list(images.pixels.shape[1:])) != self.shapes[domain]:
            raise OnwardError(
                f"{images.path} has channels and sides of {shape}, and the model {self.shapes[domain]}. "
                "Give the same as in training, or for squares set task.size."
            )


class Examples:
    """A data set of some rows of aligned images."""

    def __init__(self, aligned: Aligned, facts: Facts, rows: NDArray[Any] | None = None) -> None:
        self._domains, self.augment = aligned.domains, "none"
        self.rows = np.arange(len(self._domains[0].pixels)) if rows is None else rows
        self.labels = facts.encoded(aligned.labels, aligned.labels_from) if aligned.labels else None
        known_by = np.array([facts.model_dump_json(), *(images.fingerprint for images in self._domains)])
        labels = {} if self.labels is None else {"labels": self.labels.numpy()}
        self.fingerprint = fingerprint({"known_by": known_by, "rows": self.rows} | labels)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.rows[index]
        pixels = [torch.tensor(images.pixels[row]) for images in self._domains]
        example = {
            "images": pixels if self.augment == "none" else augmented(pixels, self.augment == "affine")
        }
        label = {} if self.labels is None else {"label": self.labels[row]}
        return example | label | ({"name": names[row]} if (names := self._domains[0].names) else {})

    @property
    def carried(self) -> dict[str, Sequence[Any]]:
        """Tells which image a prediction is for."""
        rows, names = self.rows.tolist(), self._domains[0].names
        return {"name": [names[row] for row in rows]} if names else {"index": rows}

    def describe(self, index: int) -> str:
        return " and ".join(images.place(self.rows[index]) for images in self._domains)

    def augmented(self, kind: str) -> Self:
        varied = copy.copy(self)
        varied.augment = kind
        return varied


def split_rows(first: Images, settings: GlowSettings) -> dict[str, NDArray[Any]]:
    """The last of an array validate. A folder is sorted by class, so there they are spread evenly."""
    count = len(first.pixels)
    if (apart := 0 if settings.valid else held_out(settings.valid_size, count)) >= count:
        raise OnwardError(
            f"{first.path} has {count} images, too few to validate on {apart}. Lower task.valid_size."
        )
    valid = (
        np.arange(1, apart + 1) * count // max(1, apart) - 1
        if first.names
        else np.arange(count - apart, count)
    )
    return {"train": np.delete(np.arange(count), valid)} | ({"valid": valid} if apart else {})


def _require_aligned(first: Images, other: Images) -> None:
    if first.pixels.shape[:1] + first.pixels.shape[2:] != other.pixels.shape[:1] + other.pixels.shape[2:]:
        raise OnwardError(
            f"{first.path} has shape {list(first.pixels.shape)} and {other.path} has "
            f"{list(other.pixels.shape)}. Pairs need as many images on both sides, of one size."
        )
    for ours, theirs in zip(first.names or (), other.names or (), strict=False):
        if PurePosixPath(ours).stem.casefold() != PurePosixPath(theirs).stem.casefold():
            raise OnwardError(
                f"{first.path / ours} would be paired with {other.path / theirs}. Name each pair alike."
            )


def _mention_twins(classes: list[str], path: Path) -> None:
    """They may be meant, as in a set of letters."""
    seen: dict[str, str] = {}
    for name in classes:
        if (other := seen.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)) != name:
            say(f"Warning: {path} has both {other!r} and {name!r}, which are taken as two classes.")
            return


def _numbers(labels: list[str], source: object) -> NDArray[np.float64]:
    numbers = np.array([number_in(label) for label in labels])
    if len(bad := np.flatnonzero(np.isnan(numbers))):
        raise OnwardError(
            f"Label {bad[0] + 1} of {source} is {labels[bad[0]][:40]!r}. "
            "Give a number, with a point for decimals."
        )
    return numbers
