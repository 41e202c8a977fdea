"""Turns a task's dataclass fields into the `task.*` settings, and back."""

import dataclasses
import os
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, SecretStr, create_model
from pydantic_core import to_jsonable_python

from onward.redaction import declare
from onward.trainer.config.setting_types import keys_of, validated
from onward.trainer.config.trees import children
from onward.trainer.task import Task

_RULES = ConfigDict(
    extra="forbid", coerce_numbers_to_str=True, arbitrary_types_allowed=True, protected_namespaces=()
)


def settings_model(task: type[Task], may_be_partial: bool = False) -> type[BaseModel]:
    """Build a pydantic model of the task's fields.

    Its attributes are numbered, since a field may have any name, even one that pydantic uses.
    """
    hints = _hints(task)
    definitions: dict[str, Any] = {}
    for number, field in enumerate(_fields(task)):
        default = ... if _is_required(field) and not may_be_partial else None
        definitions[f"field{number}"] = hints[field.name], Field(default, alias=_key(field))
    return create_model("TaskSettings", __config__=_RULES, **definitions)


def build_task(task: type[Task], settings: BaseModel) -> Task:
    return task(**_given(task, settings))


def checked_changes(task: Task, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Validate some of a task's settings, and return them as typed values by the fields' names."""
    if not changes:
        return {}
    model = settings_model(type(task), may_be_partial=True)
    return _given(type(task), validated(model, changes, "phases.task.", keys_of(model, "phases.task.")))


def names_files(task: Task, fields: Iterable[str]) -> bool:
    hints = _hints(type(task))
    return any(_holds_paths(hints[name]) for name in fields)


def task_values(task: Task) -> dict[str, Any]:
    hints = _hints(type(task))
    return {
        _key(field): _plain(_as_path(getattr(task, field.name), hints[field.name]))
        for field in _fields(type(task))
    }


def default_values(task: Task) -> dict[str, Any]:
    """Return the defaults as `task_values` would. A field that has no default counts with its value."""
    hints, values = _hints(type(task)), task_values(task)
    for field in (field for field in _fields(type(task)) if not _is_required(field)):
        default = field.default_factory() if callable(field.default_factory) else field.default
        values[_key(field)] = _plain(_as_path(default, hints[field.name]))
    return values


def setting_keys(task: Task) -> dict[str, str]:
    """Return each field's key, such as `task.train`, by the field's name."""
    return {field.name: f"task.{_key(field)}" for field in _fields(task)}


def task_paths(task: Task) -> dict[str, list[str]]:
    """Return the paths that each setting of type `Path` names."""
    hints, values = _hints(type(task)), task_values(task)
    found = {_key(field): values[_key(field)] for field in _fields(task) if _holds_paths(hints[field.name])}
    return {f"task.{key}": _texts_in(value) for key, value in found.items()}


def declare_secrets(task: Task) -> None:
    for field in _fields(type(task)):
        value = getattr(task, field.name)
        if isinstance(value, SecretStr) or (field.metadata.get("secret") and isinstance(value, str)):
            declare(_plain(value))


def task_identity_keys(task: type[Task]) -> dict[str, str]:
    """Return the keys that are part of the run's identity, each with the name of its field."""
    hints = _hints(task)
    return {
        f"task.{_key(field)}": field.name
        for field in _fields(task)
        if not field.metadata.get("operational") and not _holds_paths(hints[field.name])
    }


def task_identity(task: Task) -> dict[str, Any]:
    return {key: _plain(getattr(task, name)) for key, name in task_identity_keys(type(task)).items()}


def _given(task: type[Task], settings: BaseModel) -> dict[str, Any]:
    return {
        field.name: _resolved(getattr(settings, f"field{number}"))
        for number, field in enumerate(_fields(task))
        if f"field{number}" in settings.model_fields_set
    }


def _fields(task: Any) -> list[dataclasses.Field[Any]]:
    return (
        [field for field in dataclasses.fields(task) if field.init] if dataclasses.is_dataclass(task) else []
    )


def _hints(task: type[Task]) -> Mapping[str, Any]:
    try:
        return typing.get_type_hints(task, include_extras=True)
    except NameError:  # a type imported for the type checker alone
        return {field.name: Any for field in _fields(task)}


def _key(field: dataclasses.Field[Any]) -> str:
    return str(field.metadata.get("setting", field.name))


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def _holds_paths(hint: Any) -> bool:
    return hint is Path or any(map(_holds_paths, typing.get_args(hint)))


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    return [text for item in children(value).values() for text in _texts_in(item)]


def _as_path(value: Any, hint: Any) -> Any:
    """Turn text into a `Path` where the field's type says so. A task made in Python may hold either."""
    if not _holds_paths(hint) or str in typing.get_args(hint):
        return value
    if type(value) in (list, tuple):
        return [_as_path(item, hint) for item in value]
    return Path(value) if isinstance(value, str) else value


def _resolved(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_resolved, value))
    return Path(os.path.abspath(os.path.expanduser(value))) if isinstance(value, Path) else value


def _plain(value: Any) -> Any:
    """Convert a value to what JSON can hold.

    An object goes by its name, since its repr may hold an address.
    """
    if isinstance(value, SecretStr):  # declared, and so hidden like any other secret
        return value.get_secret_value()
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    return to_jsonable_python(
        _resolved(value),
        inf_nan_mode="strings",
        fallback=lambda v: (
            v.tolist() if hasattr(v, "tolist") else getattr(v, "__qualname__", type(v).__name__)
        ),
    )
