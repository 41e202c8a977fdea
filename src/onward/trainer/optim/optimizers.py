"""Builds an optimizer by name or import path, with its parameters grouped by pattern."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Field
from torch import Tensor
from torch.optim import Optimizer

from onward.errors import OnwardError, suggestion
from onward.trainer.config.setting_types import Listed, Number, Patterns, Section
from onward.trainer.optim.lamb import Lamb
from onward.trainer.patterns import matching

BY_NAME: dict[str, type[Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adamax": torch.optim.Adamax,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
    "lamb": Lamb,
}
Beta = Annotated[Number, Field(lt=1)]


def _name(name: str) -> str:
    if name.lower() not in BY_NAME and "." not in name and ":" not in name:
        raise ValueError(f"it should be a name or an import path. {suggestion(name, BY_NAME).rstrip('.?')}")
    return name.lower() if name.lower() in BY_NAME else name


def _numbers(value: Any) -> Any:
    """Convert text such as `1e-8` to numbers, since `options` has no types that would do so."""
    if isinstance(value, dict | list):
        return (
            {k: _numbers(v) for k, v in value.items()}
            if isinstance(value, dict)
            else list(map(_numbers, value))
        )
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


class GroupSettings(Section):
    """One rule of `optimizer.groups`."""

    match: Annotated[Patterns, Field(min_length=1)]
    """The patterns of a rule. A parameter takes what each rule that matches it sets, and the later rule
    wins."""
    lr_scale: Number | None = None
    """A factor on the rate, under any schedule."""
    weight_decay: Number | None = None
    """In place of the optimizer's."""


class OptimizerSettings(Section):
    """`optimizer.*`. What is left unset has the default of the optimizer's class."""

    name: Annotated[str, AfterValidator(_name)] = "adamw"
    """`adam`, `adamax`, `adagrad`, `sgd`, `lamb`, or a class such as `torch.optim.RMSprop` or
    `my_module:Lion`."""
    lr: Number = 1e-3
    """The peak rate."""
    weight_decay: Number | None = None
    """By default the class's own, so AdamW decays by 0.01."""
    betas: tuple[Beta, Beta] | None = None
    """By default the class's own."""
    eps: Number | None = None
    """By default the class's own."""
    momentum: Number | None = None
    """By default the class's own, so SGD has none."""
    options: Annotated[dict[str, Any], AfterValidator(_numbers)] = {}
    """Any other arguments, such as `{nesterov: true}`."""
    clip: Annotated[Number, Field(gt=0)] | None = None
    """The largest gradient norm."""
    groups: Annotated[list[GroupSettings], Listed] = []


def build_optimizer(
    settings: OptimizerSettings, parameters: list[Tensor], named: Mapping[str, Tensor]
) -> Optimizer:
    """Build the optimizer of `parameters`. `named` are all of the model's, a tied one under each name."""
    kind = _class_of(settings.name)
    options = settings.model_dump(exclude={"name", "clip", "groups", "options"}, exclude_none=True)
    if doubled := settings.options.keys() & OptimizerSettings.model_fields.keys():
        raise OnwardError(f"optimizer.options has {min(doubled)}. Set optimizer.{min(doubled)} instead.")
    if issubclass(kind, torch.optim.SparseAdam):
        raise OnwardError(
            "The trainer makes gradients dense, which SparseAdam refuses. Use adam, or an own loop."
        )
    options |= settings.options
    taken = inspect.signature(kind).parameters
    takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in taken.values())
    if unknown := [name for name in options if name not in taken and not takes_any]:
        raise OnwardError(
            f"The optimizer {settings.name} takes no {unknown[0]}. Remove it, or set it to null. "
            f"It takes: {', '.join(list(taken)[1:])}."
        )
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise OnwardError(
            f"The optimizer {settings.name} computes the loss again by itself. Use an own loop."
        )
    can_fuse = kind in (torch.optim.AdamW, torch.optim.Adam) and "foreach" not in options
    if can_fuse and all(parameter.is_floating_point() for parameter in parameters):
        options.setdefault("fused", True)
    try:
        return kind(_groups(settings.groups, parameters, named), **options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OnwardError(f"The optimizer {settings.name} refuses its settings: {error}") from None


def trial_shape(parameter: Tensor) -> tuple[int, ...]:
    return (2,) * parameter.ndim


def trial_state(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Find what state the optimizer keeps, by one step of a copy of it on a small dummy parameter."""
    kind = type(optimizer)
    dummy = torch.ones(
        trial_shape(parameter), dtype=parameter.dtype, device=parameter.device
    ).requires_grad_()
    gradient = torch.ones_like(dummy)
    dummy.grad = gradient.to_sparse() if kind is torch.optim.SparseAdam else gradient
    taken = inspect.signature(kind).parameters
    arguments = {key: value for key, value in optimizer.defaults.items() if key in taken}
    try:
        trial = kind([group | {"params": [dummy]}], **arguments)
        trial.step()
    except Exception as error:  # the class is the user's
        raise OnwardError(
            f"A trial step of {kind.__name__} failed ({type(error).__name__}: {error}). "
            "Check optimizer.options, or leave out init.state, which needs that step."
        ) from error
    return {key: value for key, value in trial.state[dummy].items() if value is not None}


def _groups(
    rules: list[GroupSettings], parameters: list[Tensor], named: Mapping[str, Tensor]
) -> list[dict[str, Any]]:
    """Group the parameters by what the rules that match them set. Where two set the same, the later wins."""
    chosen: dict[Tensor, dict[str, float]] = {parameter: {"lr_scale": 1.0} for parameter in parameters}
    for rule in rules:
        for parameter in {
            named[name] for name in matching("optimizer.groups", rule.match, named)
        } & chosen.keys():
            chosen[parameter] |= rule.model_dump(exclude={"match"}, exclude_none=True)
    groups: dict[Any, dict[str, Any]] = {}
    for parameter, values in chosen.items():
        groups.setdefault(frozenset(values.items()), {"params": [], **values})["params"].append(parameter)
    return list(groups.values())


def _class_of(name: str) -> type[Optimizer]:
    if name in BY_NAME:
        return BY_NAME[name]
    sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise OnwardError(f"optimizer.name is {name}, which cannot be imported: {error}.") from None
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise OnwardError(f"optimizer.name is {name}, which is not a subclass of torch.optim.Optimizer.")
    return found
