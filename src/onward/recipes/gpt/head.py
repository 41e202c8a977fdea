"""The causal model with a task's head on its classify token, and the auxiliary language-model loss."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from onward.recipes.common.lora import LoraSettings, add_lora
from onward.recipes.common.pretrained import quiet
from onward.recipes.gpt.backbone import Markers, finished_logits

HEAD = ("head",)
_STD = 0.02


class WithHead(nn.Module):
    """The language model's weights keep their names, so that transformers can load them from an export."""

    def __init__(self, language_model: Any, markers: Markers, classes: int | None, dropout: float) -> None:
        """With no `classes`, an example's sequences are choices, and each gets one score."""
        super().__init__()
        _add_markers(language_model, markers)
        self._config = language_model.config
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

    def forward(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the last block's output at each position of the flattened `tokens`."""
        shape, tokens = tokens.shape, tokens.flatten(0, 1)
        # No mask is needed: padding is on the right, where no real token looks.
        hidden = self.get_submodule(self._body)(input_ids=tokens, use_cache=False)[0].flatten(0, 1)
        ends = torch.arange(len(tokens), device=tokens.device) * tokens.shape[1] + lengths - 1
        read = hidden.index_select(0, ends).unflatten(0, shape[:2])
        if self._is_choice:  # one mask for all choices, or the noise alone would favour one
            logits = self.head(read * self.dropout(torch.ones_like(read[:, :1])))[..., 0]
        else:
            logits = self.head(self.dropout(read.sum(1)))
        return logits.float(), hidden

    @torch.no_grad()
    def add_lora(self, settings: LoraSettings, markers: Markers, like: Sequence[int]) -> None:
        """Frozen weights must come out the same at each start, so the markers copy the tokens in `like`."""
        for layer in self.token_layers():
            for weight in layer.parameters():
                weight[list(markers)] = weight[list(like)]
        add_lora(self, settings, self._body, "gpt", HEAD)

    def token_layers(self) -> tuple[nn.Module, nn.Module]:
        """The embeddings and the output layer."""
        body: Any = self.get_submodule(self._body)
        return body.get_input_embeddings(), self.get_submodule(self._output)

    def lm_loss(self, hidden: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        """The sum of each sequence's mean next-token loss. Not in `forward`: its shapes seldom repeat."""
        tokens, places = batch["tokens"], batch["has_next"]
        logits = self.get_submodule(self._output)(hidden.index_select(0, places)).float()
        losses = cross_entropy(
            finished_logits(logits, self._config), tokens.flatten()[places + 1], reduction="none"
        )
        return (losses / (batch["lengths"][places // tokens.shape[2]] - 1)).sum()


@torch.no_grad()
def _add_markers(language_model: Any, markers: Markers) -> None:
    """A model that was fine-tuned before has them already."""
    known = language_model.config.vocab_size
    with quiet():
        language_model.resize_token_embeddings(markers.classify + 1, mean_resizing=False)
    language_model.get_input_embeddings().weight[known:].normal_(std=_STD)
