"""Continues a text one token at a time."""

from collections.abc import Collection
from typing import Any

import torch

from onward.recipes.gpt.backbone import Backbone
from onward.recipes.gpt.settings import GptSettings

LONGEST_PROMPT = 1_000_000
_CACHE_NAMES = ("cache", "past_key_values")  # transformers is renaming the second to the first


def generate(
    model: Any, backbone: Backbone, prompt: list[int], ends: Collection[int], settings: GptSettings
) -> str:
    """Give what follows. `model.generate` would take the Hub's defaults, and fail past the last position."""
    device, context = model.get_input_embeddings().weight.device, backbone.context(settings.context)
    tokens, given, temperature = list(prompt), len(prompt), settings.sampling_temperature
    cache: dict[str, Any] = {}
    for _ in range(settings.sample_length):
        cache = cache if len(tokens) <= context else {}  # past that, every token's position moves
        unread = tokens[-1:] if cache else tokens[-context:]
        with torch.compiler.set_stance("force_eager"):  # each token would be another shape to compile
            output = model(input_ids=torch.tensor([unread], device=device), use_cache=True, **cache)
        cache = next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})
        logits = (
            output.logits[0, -1, : backbone.encoder.get_vocab_size()].cpu().double()
        )  # MPS has no float64
        logits = logits - logits.max()
        chosen = torch.multinomial((logits / temperature).softmax(0), 1) if temperature else logits.argmax()
        if int(chosen) in ends:
            break
        tokens.append(int(chosen))
    # Decoded together, since a token's spaces may depend on the one before.
    before, whole = backbone.encoder.decode(tokens[:given]), backbone.encoder.decode(tokens)
    return str(whole[len(before) :])
