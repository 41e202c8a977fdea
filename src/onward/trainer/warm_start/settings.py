"""Defines the settings of a warm start."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from onward.trainer.config.setting_types import Patterns, Section, flattened


def _resolved(location: str) -> str:
    """Make a path absolute. It need not exist: a run that has a checkpoint no longer reads it."""
    is_address = re.match(r"(?i)s3:/|[a-z][\w+.-]*://", location)
    return location if is_address else os.path.abspath(os.path.expanduser(location))


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _rejoined(rules: Any) -> Any:
    """Rejoin the patterns that the command line split at every dot, as in `init.rename.encoder.*=…`."""
    return flattened(rules) if isinstance(rules, Mapping) else {} if rules is None else rules


def _balanced(rules: dict[str, str]) -> dict[str, str]:
    for old, new in rules.items():
        if re.sub(r"\[!?+.[^]]*]", "", old).count("*") != new.count("*"):
            raise ValueError(
                f'{old!r} and {new!r} should have as many *, as in {{"encoder.*": "backbone.*"}}'
            )
    return rules


class InitSettings(Section):
    """One of `init`: a source of first weights, and which of its tensors to take."""

    location: Annotated[
        str, Field(alias="from", min_length=1), BeforeValidator(_as_text), AfterValidator(_resolved)
    ]
    """A [warm start](trainer.md#warm-starts)'s source, used only while `dir` holds no checkpoint."""
    checkpoint: str | None = None
    """Of a run: `last`, `best`, a step or a kept name. By default `best` if there is one, else `last`; with
    `init.state`, `last`."""
    only: Patterns = []
    """Patterns of the tensors to take, by default all."""
    skip: Patterns = []
    """Patterns of the tensors to leave."""
    rename: Annotated[dict[str, str], BeforeValidator(_rejoined), AfterValidator(_balanced)] = {}
    """From the source's names to the model's. Each `*` carries over, and the first rule that matches
    applies."""
    state: bool = False
    """Also [take](trainer.md#taking-the-optimizers-state) the optimizer's state and the step."""

    @model_validator(mode="before")
    @classmethod
    def _a_path_is_enough(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | cls) else {"from": value}
