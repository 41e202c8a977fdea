"""What a recipe keeps beside its weights, as JSON: the facts that it took from the training data."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, TypeAdapter

from onward.checkpoint.layout import ASSETS
from onward.errors import OnwardError
from onward.storage.folder import open_folder

Facts = TypeVar("Facts")


def write_facts(folder: Path, recipe: str, facts: BaseModel) -> None:
    (folder / f"{recipe}.json").write_text(facts.model_dump_json(indent=1) + "\n", encoding="utf-8")


def read_facts(location: Path | str, recipe: str, kind: type[Facts], role: str = "The model") -> Facts:
    """`location` is a run or an export, and `kind` a pydantic model or a dataclass."""
    folder, name = open_folder(str(location)), f"{recipe}.json"
    found = [each for each in (f"{ASSETS}/{name}", name) if folder.size(each) is not None]
    if not found:
        raise OnwardError(f"{role} has no {name}. Give a run of the {recipe} recipe, or an export of one.")
    try:
        return TypeAdapter(kind).validate_json(folder.read(found[0]))
    except (OSError, ValueError):
        raise OnwardError(
            f"{role} has a damaged {name}. Resume that run, which writes it again, and export it anew."
        ) from None
