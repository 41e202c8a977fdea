"""Defines the types that settings share, validates a section of them, and explains a mistake."""

import typing
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from onward.errors import OnwardError, suggestion

Model = TypeVar("Model", bound=BaseModel)
_REPEATS = ("models.", "phases.")  # whose keys repeat others' names


def not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def checked_by(parse: Any, name: str, **options: Any) -> AfterValidator:
    def check(value: Any) -> Any:
        parse(name, value, **options)
        return value

    return AfterValidator(check)


Whole = Annotated[int, BeforeValidator(not_a_bool), Field(ge=0, lt=2**63)]
Positive = Annotated[Whole, Field(gt=0)]
Number = Annotated[float, BeforeValidator(not_a_bool), Field(ge=0, allow_inf_nan=False)]
Share = Annotated[Number, Field(le=1)]
Word = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Listed = BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [] if v is None else [v])
"""One value stands for a list of one."""
Patterns = Annotated[list[str], Listed]


class Section(BaseModel):
    """The base class of a group of settings, which refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, defer_build=True, serialize_by_alias=True
    )


def flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= (
            flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        )
    return flat


def keys_of(model: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        key, kind = f"{prefix}{field.alias or name}", section_in(field.annotation)
        keys += keys_of(kind, f"{key}.") if kind else [key]
    return keys


def section_in(annotation: Any) -> type[BaseModel] | None:
    """Find the class of settings in a type, also where that is a list or a mapping of them."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)


def validated(model: type[Model], values: Mapping[str, Any], prefix: str, known: list[str]) -> Model:
    """Validate values, or explain the first mistake. `known` are the keys that a misspelt one may mean."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A misspelt key also causes a missing one, and is the more useful of the two to report.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise OnwardError(_explained(faults[0], prefix, known)) from None


def _explained(fault: ErrorDetails, prefix: str, known: list[str]) -> str:
    key = prefix + ".".join(str(part) for part in fault["loc"] if not isinstance(part, int))
    given = fault["input"]
    if fault["type"] == "extra_forbidden":
        key = next(iter(flattened({key: given})), key)
        same_name = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
        if not key.startswith(_REPEATS):
            same_name = [other for other in same_name if not other.startswith(_REPEATS)]
        cure = f"Did you mean {' or '.join(same_name)}?" if same_name else suggestion(key, known)
        return f"There is no setting {key}. {cure}"
    if fault["type"] == "value_error" and isinstance(given, Mapping):  # of settings that do not go together
        return f"{key or 'The settings'}: {fault['msg'].removeprefix('Value error, ')}."
    if inside := [other for other in known if other.startswith(f"{key}.")]:
        return f"{key} is {given!r}, but is a group of settings. Set one of {', '.join(inside)}."
    if fault["type"] == "missing" and key in known:
        return f"The setting {key} is missing. Add it to the config, or give {key}=... on the command line."
    key = next((other for other in known if f"{key}.".startswith(f"{other}.")), key)
    reason = fault["msg"].replace("Input", "it").removeprefix("Value error, ")
    return f"{key} is {given!r}, but {reason}."
