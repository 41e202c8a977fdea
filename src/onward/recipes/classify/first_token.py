"""Leave out work that cannot reach the logits.

These models' heads read only the first token, and no token sees another after the last attention. The last
feed-forward block, two thirds of its layer's arithmetic, is therefore needed for that one token alone.
Hooks do the cutting, so the model's class and `state_dict` stay as `transformers` expects them.
"""

from typing import Any

from torch import Tensor, nn

_BERT_NORM = "encoder.layer.{last}.attention.output.LayerNorm"
_NORM_AFTER_ATTENTION = {
    "bert": _BERT_NORM,
    "distilbert": "transformer.layer.{last}.sa_layer_norm",
    "roberta": _BERT_NORM,
    "xlm-roberta": _BERT_NORM,
}


def skip_unread_tokens(model: Any) -> None:
    """Does nothing to a model of another kind."""
    config = model.config
    if config.model_type not in _NORM_AFTER_ATTENTION or config.chunk_size_feed_forward:
        return
    name = _NORM_AFTER_ATTENTION[config.model_type].format(last=config.num_hidden_layers - 1)
    if norm := dict(model.base_model.named_modules()).get(name):
        norm.register_forward_pre_hook(_first_token)


def _first_token(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :1]
