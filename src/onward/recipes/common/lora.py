"""LoRA through peft: low-rank updates of the linear layers, with the pretrained weights frozen."""

import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator
from torch import nn

from onward import OnwardError
from onward.recipes.common import needed
from onward.recipes.common.settings import Count, NotNegative, Rate, switch
from onward.toolkit import LORA, Listed, Section


class LoraSettings(Section):
    """`task.lora.*`."""

    rank: Count = 16
    alpha: NotNegative = 32
    dropout: Rate = 0.0
    layers: Annotated[list[str], Listed] = []  # noqa: RUF012
    """The ends of the layers' names. By default, all linear layers but the head's."""


Lora = Annotated[LoraSettings | None, BeforeValidator(switch)]


def checked_lora(value: Any) -> LoraSettings | None:
    """For a task that is built in Python, where `True` or a dict has not been converted."""
    return None if (given := switch(value)) is None else LoraSettings.model_validate(given)


def with_lora_defaults(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """An adapter takes a higher rate, and its checkpoints need not hold the pretrained weights."""
    optimizer = {**defaults.get("optimizer", {}), "lr": 2e-4}
    return {**defaults, "optimizer": optimizer, "checkpoint": {"leave_out_frozen": True}}


def add_lora(
    model: nn.Module, settings: LoraSettings, body: str, recipe: str, head: Sequence[str] = ()
) -> None:
    """Adapt the linear layers under `body`, and train only those updates and the modules in `head`."""
    peft, config = needed("peft", recipe), _config(model, settings, body, head)
    with warnings.catch_warnings(action="ignore"):
        peft.inject_adapter_in_model(peft.LoraConfig(**config | {"modules_to_save": None}), model)
    for name in head:
        model.get_submodule(name).requires_grad_(True)


def export_lora(
    folder: Path, model: nn.Module, settings: LoraSettings, body: str, head: Sequence[str], **about: Any
) -> None:
    """Write the adapter's config, in peft's terms. `model` has no adapter yet, and needs no weights."""
    config = {"peft_type": "LORA", **about, **_config(model, settings, body, head), "inference_mode": True}
    (folder / LORA).write_text(json.dumps(config, indent=2) + "\n")


def _config(model: nn.Module, settings: LoraSettings, body: str, head: Sequence[str]) -> dict[str, Any]:
    linear = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"  # GPT-2's, which is transposed
        if name.startswith(f"{body}.") and not any(f"{name}.".startswith(f"{each}.") for each in head)
    }
    ends = sorted({name.rpartition(".")[2] for name in linear})
    if unknown := [end for end in settings.layers if not any(f".{n}".endswith(f".{end}") for n in linear)]:
        raise OnwardError(
            f"task.lora.layers has {unknown[0]!r}. The linear layers end in: {', '.join(ends)}."
        )
    chosen = [n for n in linear if any(f".{n}".endswith(f".{end}") for end in settings.layers or ends)]
    if not chosen:
        raise OnwardError("task.lora finds no linear layer in this model. Leave it out.")
    return {
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "lora_dropout": settings.dropout,
        "target_modules": chosen,
        "fan_in_fan_out": not isinstance(linear[chosen[0]], nn.Linear),
        "modules_to_save": list(head) or None,
    }
