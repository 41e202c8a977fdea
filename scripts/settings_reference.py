"""Prints docs/settings-reference.md from the settings' definitions and the docstrings under them."""

import ast
import dataclasses
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from onward.trainer.config.lookup import find_task
from onward.trainer.config.recipe_index import recipe_names
from onward.trainer.config.setting_types import section_in
from onward.trainer.config.settings import OPERATIONAL, Settings
from onward.trainer.config.task_fields import settings_model, task_identity_keys

OPENING = """# Settings reference

`make docs` writes this page from the definitions. [Settings](settings.md) says how to give and change them.
A task may have defaults of its own: `onward init RECIPE` prints a recipe's.
"""


def meanings(section: type[BaseModel]) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(section)).body
    return {
        field.target.id: " ".join(text.value.value.split())
        for field, text in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def shown(default: Any) -> str:
    if default is None or default in ([], {}):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(to_jsonable_python(default))}`"


def trainer_rows(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """A section that has a docstring of its own is not opened. Any other key must have one."""
    described = meanings(section)
    for name, field in section.model_fields.items():
        key, inner = f"{prefix}{field.alias or name}", section_in(field.annotation)
        if inner and name not in described:
            yield from trainer_rows(inner, f"{key}.")
        else:
            yield key, "" if inner or field.is_required() else shown(field.default), described[name]


def task_rows(recipe: str) -> Iterator[tuple[str, str, str]]:
    task = find_task(recipe)
    defaults = {each.metadata.get("setting", each.name): each for each in dataclasses.fields(task)}
    for field in settings_model(task).model_fields.values():
        key, own, inner = f"task.{field.alias}", defaults[field.alias], section_in(field.annotation)
        default = own.default if own.default_factory is dataclasses.MISSING else own.default_factory()
        is_free = "" if key in task_identity_keys(task) else "yes"
        if not isinstance(default, BaseModel):
            yield key, "required" if default is dataclasses.MISSING else shown(default), is_free
        for name, part in inner.model_fields.items() if inner else ():
            yield (
                f"{key}.{part.alias or name}",
                "required" if part.is_required() else shown(part.get_default(call_default_factory=True)),
                is_free,
            )


def table(title: str, last_heading: str, rows: Any, note: str = "") -> str:
    lines = [f"| `{key}` | {default} | {last} |" for key, default, last in rows]
    return "\n".join(
        [f"## {title}\n{note}", f"| key | default | {last_heading} |", "|---|---|---|", *lines, ""]
    )


def page() -> str:
    rows = list(trainer_rows(Settings))
    free = [row for row in rows if row[0].partition(".")[0] in OPERATIONAL]
    name = (
        "task.name",
        "",
        "a recipe, `file.py:Class` or `module:Class`. Other `task.` keys are its fields.",
    )
    parts = [
        table(
            "Settings that decide the result", "meaning", [name, *(row for row in rows if row not in free)]
        ),
        table("Settings that may change freely", "meaning", free),
    ]
    for recipe in recipe_names():
        note = "" if recipe == "digits" else f"\n[Its page]({recipe}.md) explains them.\n"
        parts.append(
            table(f"The `{recipe}` recipe", "free, while the data is the same", task_rows(recipe), note)
        )
    return "\n".join([OPENING, *parts])


if __name__ == "__main__":
    print(page(), end="")
