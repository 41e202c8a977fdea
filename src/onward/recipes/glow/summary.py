"""Tells what a split's images are, and what makes them unfit."""

from collections.abc import Iterator

from onward.recipes.common.folders import splits_as_classes
from onward.recipes.common.summaries import Overview, class_counts, counted
from onward.recipes.glow.data import Aligned, Examples, Facts
from onward.recipes.glow.images import Images
from onward.recipes.glow.settings import GlowSettings

_FEWEST_IDS = 10  # fewer images may well be one of each class


def add_images(
    overview: Overview, split: str, aligned: Aligned, examples: Examples, facts: Facts, settings: GlowSettings
) -> None:
    domains, is_training = aligned.domains, split == "train"
    noun = "pair" if len(domains) > 1 else "volume" if settings.volumes else "image"
    total = len(domains[0].pixels)
    is_part = len(examples) < total
    amount = f"{len(examples):,} of " * is_part + counted(total, noun)
    details = {"example": examples.describe(0)}
    if is_training:
        details["levels"] = str(settings.levels)
    if aligned.labels and examples.labels is not None:
        details["example"] += f": {aligned.labels[examples.rows[0]]}"
        labels = examples.labels[examples.rows]
        source = f" from {aligned.labels_from.name}" * (aligned.labels_from != domains[0].path)
        if facts.classes:
            details["classes"] = class_counts(facts.classes, labels.tolist()) + source
        else:
            low, high = (float(end) * facts.std + facts.mean for end in labels.aminmax())
            details["labels"] = f"numbers between {low:.4g} and {high:.4g}{source}"
    overview.add(
        split,
        f"{amount} in {' and '.join(map(_described, domains))}",
        details,
        [words for images in domains for words in images.passed_over if is_training or not is_part],
        [
            *(fault for images in domains for fault in images.faults),
            *(_nothing_to_learn(aligned, facts, settings) if is_training else ()),
        ],
    )


def _described(images: Images) -> str:
    channels, *sides = images.pixels.shape[1:]
    size = " by ".join(map(str, reversed(sides)))
    return f"{images.path.absolute().name} ({size}, {'grey' if channels == 1 else 'colour'})"


def _nothing_to_learn(training: Aligned, facts: Facts, settings: GlowSettings) -> Iterator[str]:
    dropped = 8 - settings.bits
    for images in training.domains:
        level = images.pixels.flat[0] >> dropped
        if all((image >> dropped == level).all() for image in images.pixels):
            yield (
                f"Every pixel of {images.path} is the same at task.bits={settings.bits}. "
                "Scale the values to lie between 0 and 255."
            )
    yield from splits_as_classes(facts.classes, training.labels_from)
    if len(facts.classes) == len(training.labels or ()) >= _FEWEST_IDS:
        yield (
            f"Each of the {len(facts.classes):,} labels in {training.labels_from} is a class of its own, as "
            "ids or file names would be. Give the classes, or leave task.condition out."
        )
