"""What a recipe keeps beside its weights, as JSON: the facts that it took from the training data."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from onward.errors import OnwardError
from onward.store.layout import ASSETS

Facts = TypeVar("Facts", bound=BaseModel)


def write_facts(folder: Path, recipe: str, facts: BaseModel) -> None:
    (folder / f"{recipe}.json").write_text(facts.model_dump_json(indent=1) + "\n", encoding="utf-8")


def read_facts(folder: Path, recipe: str, kind: type[Facts], role: str = "The model") -> Facts:
    """`folder` is a run or an export."""
    name = f"{recipe}.json"
    if not (path := next((p for p in (folder / ASSETS / name, folder / name) if p.is_file()), None)):
        raise OnwardError(f"{role} has no {name}. Give a run of the {recipe} recipe, or an export of one.")
    try:
        return kind.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        raise OnwardError(
            f"{role} has a damaged {name}. Resume that run, which writes it again, and export it anew."
        ) from None
