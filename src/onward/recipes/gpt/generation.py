"""Continues a text, one token at a time."""

from typing import Any

import torch

from onward.recipes.gpt.backbone import Backbone

_CACHE_NAMES = ("cache", "past_key_values")  # transformers is renaming the second to the first


def continuation(
    model: Any, backbone: Backbone, prompt: str, length: int, temperature: float, context: int
) -> str:
    """Not `model.generate`, which follows the Hub's own defaults and fails past the model's positions."""
    device, end = model.get_input_embeddings().weight.device, backbone.tokenizer.eos_token_id
    tokens = backbone.encode([prompt])[0] or [backbone.encode(["."])[0][0] if end is None else end]
    given = len(tokens)
    cache: dict[str, Any] = {}
    for _ in range(length):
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
        if int(chosen) == end:
            break
        tokens.append(int(chosen))
    # Decoded together, since a token's spaces may depend on the one before.
    before, whole = backbone.encoder.decode(tokens[:given]), backbone.encoder.decode(tokens)
    return str(whole[len(before) :])
