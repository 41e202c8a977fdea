"""What a source holds, in one form for every format. A tensor is read only when it is asked for."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from onward.errors import DamageError, OnwardError


class Weight(NamedTuple):
    shape: tuple[int, ...]
    identity: Hashable
    """Equal for the names of a tied weight."""
    read: Callable[[], Tensor]
    left_out: str | None = None
    """The checksum of a frozen tensor that its run did not store."""


class Slot(NamedTuple):
    """One parameter's place in a saved optimizer."""

    name: str | None
    shape: tuple[int, ...] | None
    read: Callable[[], dict[str, Any]] | None
    """None for a parameter that never had a gradient."""


@dataclass
class Contents:
    label: str
    weights: dict[str, Weight]
    step: int | None = None
    groups: list[list[Slot]] = field(default_factory=list)
    """The parameter groups of all saved optimizers."""
    close: Callable[[], object] = lambda: None


def unreadable(place: object, fault: object) -> DamageError:
    return DamageError(f"{place} is damaged, or not what its name says ({fault})")


@contextmanager
def reading(source: str) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise DamageError(
            f"init.from: {error}.\nCopy or download it again. Of a run, `onward check` lists the whole "
            "checkpoints; choose one with init.checkpoint."
        ) from None
    except OSError as error:
        raise OnwardError(f"init.from is {source}, which cannot be read: {error}.") from None
