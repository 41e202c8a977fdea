"""What a recipe keeps beside its weights, as JSON: the facts that it took from the training data."""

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
