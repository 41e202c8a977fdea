"""The causal model with a task's head on its classify token, and the auxiliary language-model loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from onward.recipes.gpt.sequences import Markers
from onward.recipes.pretrained import quiet

_STD = 0.02


class WithHead(nn.Module):
    """The language model's weights keep their names, so that transformers can load them from an export."""

    def __init__(self, language_model: Any, classes: int | None, dropout: float) -> None:
        """With no `classes`, an example's sequences are choices, and each gets one score."""
        super().__init__()
        _add_markers(language_model)
        self._body, self._is_choice = language_model.base_model_prefix, classes is None
        output = language_model.get_output_embeddings()
        self._output = next(
            name for name, child in language_model.named_children() if output in child.modules()
        )
        for name, child in language_model.named_children():
            self.add_module(name, child)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(output.in_features, classes or 1)
        nn.init.normal_(self.head.weight, std=_STD)
        nn.init.zeros_(self.head.bias)

    def forward(self, batch: Mapping[str, Tensor], with_lm: bool = False) -> tuple[Tensor, Tensor | None]:
        """The logits, and the sum over the sequences of each one's mean next-token loss."""
        tokens, lengths = batch["tokens"].flatten(0, 1), batch["lengths"]
        # No mask is needed: padding is on the right, where no real token looks.
        hidden = self.get_submodule(self._body)(input_ids=tokens, use_cache=False)[0].flatten(0, 1)
        ends = torch.arange(len(tokens), device=tokens.device) * tokens.shape[1] + lengths - 1
        read = hidden.index_select(0, ends).unflatten(0, batch["tokens"].shape[:2])
        if self._is_choice:  # one mask for all choices, or the noise alone would favour one
            logits = self.head(read * self.dropout(torch.ones_like(read[:, :1])))[..., 0]
        else:
            logits = self.head(self.dropout(read.sum(1)))
        if not with_lm:
            return logits.float(), None
        places = batch["has_next"]
        guesses = self.get_submodule(self._output)(hidden.index_select(0, places))
        losses = cross_entropy(guesses.float(), tokens.flatten()[places + 1], reduction="none")
        return logits.float(), (losses / (lengths[places // tokens.shape[1]] - 1)).sum()


@torch.no_grad()
def _add_markers(language_model: Any) -> None:
    known = language_model.config.vocab_size
    with quiet():
        language_model.resize_token_embeddings(known + len(Markers._fields), mean_resizing=False)
    language_model.get_input_embeddings().weight[known:].normal_(std=_STD)
