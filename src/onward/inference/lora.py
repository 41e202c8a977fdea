"""Turns the weights of a model with a LoRA adapter into the adapter alone, or into a merged model.

A task takes part by writing peft's config as `lora.json`, after `peft.inject_adapter_in_model`.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from onward.checkpoint.layout import ASSETS, LORA
from onward.checkpoint.manifest import checksum
from onward.checkpoint.tensor_files import describe
from onward.inference.trained import Weight

ADAPTER = "adapter_model.safetensors"
IN_AN_ADAPTER = {LORA: "adapter_config.json", "config.json": f"{ASSETS}/config.json"}
"""Where an adapter's export has these. Beside a config.json, transformers would expect a whole model."""
_BASE, _DOWN, _UP = ".base_layer.", ".lora_A.default.", ".lora_B.default."


def adapter_keys(keys: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, str]:
    """Choose the model's keys that belong to the adapter, each with its name in peft's file."""
    whole = tuple(f"{name}." for name in config.get("modules_to_save") or ())
    return {
        key: "base_model.model." + key.replace(_DOWN, ".lora_A.").replace(_UP, ".lora_B.")
        for key in keys
        if _DOWN in key or _UP in key or key.startswith(whole)
    }


def digest_of_base(weights: Mapping[str, Weight], adapter: Collection[str]) -> str:
    """Digest all that an adapter's export leaves out, so that another base model is noticed."""
    base = {key: weight for key, weight in weights.items() if key not in adapter}
    return checksum(
        " ".join(w.checksum or describe(w.value()).checksum for _, w in sorted(base.items())).encode()
    )


def merged(weights: Mapping[str, Weight], config: Mapping[str, Any]) -> dict[str, Weight]:
    """Give the weights of the plain model, with each update added to its layer's weight."""
    plain = {}
    for key, weight in weights.items():
        if key.endswith(f"{_BASE}weight"):
            down, up = (weights[key.replace(_BASE, part)] for part in (_DOWN, _UP))
            weight = weight._replace(read=partial(_updated, weight, down, up, config))
        if _DOWN not in key and _UP not in key:
            plain[key.replace(_BASE, ".")] = weight
    return plain


def _updated(base: Weight, down: Weight, up: Weight, config: Mapping[str, Any]) -> Tensor:
    update: Tensor = up.read().double() @ down.read().double() * (config["lora_alpha"] / config["r"])
    return base.read().double() + (update.T if config.get("fan_in_fan_out") else update)
