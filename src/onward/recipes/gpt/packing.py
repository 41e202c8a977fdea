"""Packs a slice's chats into one row with no padding, in which what they all begin with stands once.

Only attention sees them apart again, each with its own copy of that beginning. So no chat reads another,
and a system prompt costs its tokens once for the slice.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from onward.recipes.common import needed

Chat = tuple[NDArray[np.int32], NDArray[np.bool_]]
"""The tokens, and which of them are targets."""

_ATTENTION = "onward_packed"
# In these, tokens meet only in an attention that can be replaced. Others may seem so, and not be.
_FAMILIES = {
    *("cohere", "gemma", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo"),
    *("olmo2", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
}


def can_pack(config: Any, context: int) -> bool:
    return config.model_type in _FAMILIES and (getattr(config, "sliding_window", None) or context) >= context


def use_packed_attention(model: Any) -> None:
    """The model still takes ordinary batches, as in generating."""
    transformers = needed("transformers", "gpt")
    transformers.AttentionInterface.register(_ATTENTION, _attention)
    masks = transformers.AttentionMaskInterface
    masks.register(_ATTENTION, masks()["sdpa"])
    model.set_attn_implementation(_ATTENTION)


def collated(chats: Sequence[Chat], packs: bool) -> dict[str, Any]:
    """Give the model's `inputs`, the `targets`, and the `places` of the outputs that predict them."""
    lengths = np.array([len(tokens) - 1 for tokens, _ in chats])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(is_real.shape, np.int64)  # on the right, where no real token looks
    padded[is_real] = np.concatenate([tokens[:-1] for tokens, _ in chats])
    places = np.arange(padded.size).reshape(padded.shape)
    inputs = {"input_ids": padded}
    if packs:
        shared = int(np.cumprod((padded == padded[0]).all(0) & is_real.all(0)).sum())
        is_kept = is_real.copy()
        is_kept[1:, :shared] = False
        kept = places[is_kept]
        places = np.zeros_like(places)
        places[is_kept] = np.arange(len(kept))
        places[:, :shared] = places[0, :shared]
        inputs = {"input_ids": padded[is_kept][None], "position_ids": kept[None] % lengths.max()}
        # transformers leaves a mask of four dimensions alone.
        inputs |= {"attention_mask": np.ones((1, 1, 1, 1), bool), "to_chats": places, "from_chats": kept}
    predicts = np.concatenate([is_target[1:] for _, is_target in chats])
    return {
        "inputs": {name: torch.from_numpy(array) for name, array in inputs.items()},
        "places": torch.from_numpy(places[is_real][predicts]),
        "targets": torch.from_numpy(
            np.concatenate([tokens[is_target] for tokens, is_target in chats])
        ).long(),
    }


def predicting(model: Any, batch: Mapping[str, Any]) -> Tensor:
    """Compute the last block's outputs at the places that predict a target."""
    hidden: Tensor = model.base_model(**batch["inputs"], use_cache=False)[0]
    return hidden.flatten(0, 1).index_select(0, batch["places"])


def _attention(module: Any, *given: Any, to_chats: Any = None, from_chats: Any = None, **options: Any) -> Any:
    usual = needed("transformers", "gpt").AttentionInterface()["sdpa"]
    if to_chats is None:
        return usual(module, *given, **options)
    apart = (
        each[0]
        .transpose(0, 1)
        .index_select(0, to_chats.flatten())
        .unflatten(0, to_chats.shape)
        .transpose(1, 2)
        for each in given[:3]  # the queries, keys and values
    )
    output, _ = usual(module, *apart, **options | {"attention_mask": None, "is_causal": True})
    return output.flatten(0, 1).index_select(0, from_chats)[None], None
