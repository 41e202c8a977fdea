"""What a recipe keeps beside its weights, as JSON: the facts that it took from the training data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, TypeAdapter

from onward import OnwardError
from onward.toolkit import read_asset

Facts = TypeVar("Facts")


def write_facts(folder: Path, recipe: str, facts: BaseModel) -> None:
    (folder / f"{recipe}.json").write_text(facts.model_dump_json(indent=1) + "\n", encoding="utf-8")


def read_facts(location: Path | str, recipe: str, kind: type[Facts], role: str = "The model") -> Facts:
    """`location` is a run or an export, and `kind` a pydantic model or a dataclass."""
    name = f"{recipe}.json"
    try:
        if (content := read_asset(location, name)) is None:
            raise OnwardError(
                f"{role} has no {name}. Give a run of the {recipe} recipe, or an export of one."
            )
        return TypeAdapter(kind).validate_json(content)
    except (OSError, ValueError):
        raise OnwardError(
            f"{role} has a damaged {name}. Resume that run, which writes it again, and export it anew."
        ) from None


@contextmanager
def reading_saved(noun: str) -> Iterator[None]:
    """Turn a failure to read the classes or words that `Task.export` wrote into a refusal."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise OnwardError(
            f"The {noun} that were saved with the model cannot be read: {error}. "
            "Resume the run, which writes them again, and export it anew."
        ) from error
