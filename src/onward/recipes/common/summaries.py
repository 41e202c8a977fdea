"""What a recipe has read: a line for each split, with indented details, and the faults that it found."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from onward.recipes.common.settings import FREE
from onward.toolkit import printable

_MOST_SHOWN = 8
_LONGEST_EXAMPLE = 200  # characters


class Overview:
    """Collects a task's `summary` and `data_faults`. A split that is read again replaces its entry."""

    def __init__(self) -> None:
        self._sections: dict[str, str] = {}
        self._faults: dict[str, Sequence[str]] = {}

    def add(
        self,
        split: str,
        head: str,
        details: Mapping[str, str] | None = None,
        passed_over: Sequence[str] = (),
        faults: Sequence[str] = (),
    ) -> None:
        """A detail that is empty is left out."""
        shown = {**(details or {}), "passed over": "; ".join(passed_over)}
        lines = [f"{split}: {head}", *(f"  {name}: {text}" for name, text in shown.items() if text)]
        self._sections[split], self._faults[split] = "\n".join(map(printable, lines)), faults

    def summary(self) -> str:
        return "\n".join(self._sections.values())

    def faults(self) -> list[str]:
        return list(dict.fromkeys(fault for faults in self._faults.values() for fault in faults))


@dataclass(kw_only=True)
class Checked:
    """Give a task its `summary` and `data_faults`, and the setting that overrules the faults."""

    check_data: bool = field(default=True, metadata=FREE)

    @cached_property
    def overview(self) -> Overview:
        return Overview()

    def summary(self) -> str:
        return self.overview.summary()

    def data_faults(self) -> Sequence[str]:
        cure = "If the data is meant to be so, set task.check_data=false."
        return [f"{fault} {cure}" for fault in self.overview.faults()] if self.check_data else []

    def note_texts(
        self, split: str, head: str, passed_over: Sequence[str], faults: Iterable[str | None], **details: str
    ) -> None:
        """Add a split of texts to the overview, with a long example cut short."""
        if len(example := details.get("example", "")) > _LONGEST_EXAMPLE:
            details["example"] = f"{example[:_LONGEST_EXAMPLE]}..."
        self.overview.add(split, head, details, passed_over, list(filter(None, faults)))


def counted(count: int, noun: str) -> str:
    """Gives "1 row" or "8,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def if_any(count: int, noun: str, words: str) -> list[str]:
    """Gives ["3 rows with no code"], or nothing for a count of 0."""
    return [f"{counted(count, noun)} {words}"] if count else []


def first_few(names: Iterable[object]) -> str:
    """Lists some names, and counts the rest."""
    shown = list(map(str, names))
    rest = len(shown) - _MOST_SHOWN
    return ", ".join(shown[:_MOST_SHOWN]) + f" and {rest:,} more" * (rest > 0)


def class_counts(classes: Sequence[str], numbers: Iterable[int]) -> str:
    """Gives "2 (cat 40, dog 38)" from each example's place in `classes`."""
    counts = Counter(numbers)
    return f"{len(classes):,} ({first_few(f'{name} {counts[n]:,}' for n, name in enumerate(classes))})"
