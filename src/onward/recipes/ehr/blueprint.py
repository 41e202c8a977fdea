"""All that describes a model apart from its weights: the vocabulary, the sizes and the head."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from onward import OnwardError
from onward.recipes.common import needed
from onward.recipes.common.pretrained import quiet
from onward.recipes.common.settings import Count, Rate
from onward.recipes.ehr.histories import Histories
from onward.recipes.ehr.settings import EhrSettings

RESERVED = ("[PAD]", "[MASK]", "[UNK]")
PAD, MASK, UNKNOWN, FIRST_CODE = range(4)
MAX_VISIT = 999

_HELD_OUT = (0.1, 0.2)
_FILE = "ehr.json"
_SIZES = {"layers": 6, "heads": 6, "width": 192, "feed_forward": 64}
_POSITIONS = 512


@dataclass(frozen=True, repr=False)
class Blueprint:
    """A model's sizes, vocabulary and head, as `ehr.json` stores them."""

    layers: Count
    heads: Count
    width: Count
    feed_forward: Count
    positions: Count
    held_out: tuple[Rate, Rate] | None
    """None if the splits came as files."""
    is_classifier: bool
    vocabulary: list[str]
    """By id: the reserved ones, then the training split's codes, commonest first."""

    def __post_init__(self) -> None:
        if self.width % self.heads or len(self.vocabulary) <= FIRST_CODE:
            raise ValueError("No model has these sizes.")

    @classmethod
    def new(cls, settings: EhrSettings, train: Histories) -> "Blueprint":
        sizes = {name: getattr(settings, name) or default for name, default in _SIZES.items()}
        if sizes["width"] % sizes["heads"]:
            raise OnwardError(
                f"task.width is {sizes['width']}, no multiple of task.heads ({sizes['heads']}). Change one."
            )
        counts = np.bincount(train.codes).tolist()
        ranked = sorted((-count, name) for count, name in zip(counts, train.names, strict=False) if count)
        return cls(
            **sizes,
            positions=max(_POSITIONS, settings.max_length or 0),
            held_out=shares(settings, None),
            is_classifier=train.labels is not None,
            vocabulary=[*RESERVED, *(name for _, name in ranked)],
        )

    def adapted(self, settings: EhrSettings, train: Histories) -> "Blueprint":
        """For a run that starts from this one."""
        for name in _SIZES:
            if (given := getattr(settings, name)) not in (None, own := getattr(self, name)):
                raise OnwardError(f"task.{name} is {given}, but task.pretrained has {own}. Set it to null.")
        if (settings.max_length or 0) > self.positions:
            raise OnwardError(f"task.max_length is above the {self.positions} of task.pretrained. Lower it.")
        if set(self.vocabulary).isdisjoint(train.names):
            raise OnwardError(
                "task.pretrained knows none of the codes in task.train. Check task.code, and that both runs "
                "spell codes alike (dots, leading zeros, prefixes)."
            )
        return replace(self, held_out=shares(settings, self), is_classifier=train.labels is not None)

    def may_have_seen(self, histories: Histories) -> int:
        """How many of these patients the run that wrote this did not hold out by their ids."""
        return int((histories.draws("split") >= sum(self.held_out or ())).sum())

    def export(self, folder: Path, dropout: float) -> None:
        (folder / _FILE).write_text(json.dumps(vars(self), indent=1) + "\n")
        with quiet():
            self._config(dropout).save_pretrained(folder)

    def model(self, dropout: float) -> nn.Module:
        config = self._config(dropout)
        model: nn.Module = getattr(needed("transformers", "ehr"), config.architectures[0])(config)
        return model

    def _config(self, dropout: float) -> Any:
        # One logit under binary cross-entropy is what transformers calls multi-label.
        head = {"num_labels": 1, "problem_type": "multi_label_classification"} if self.is_classifier else {}
        return needed("transformers", "ehr").BertConfig(
            architectures=["BertForSequenceClassification" if self.is_classifier else "BertForPreTraining"],
            vocab_size=len(self.vocabulary),
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            hidden_size=self.width,
            intermediate_size=self.feed_forward,
            max_position_embeddings=self.positions,
            type_vocab_size=MAX_VISIT + 1,
            hidden_dropout_prob=dropout,
            attention_probs_dropout_prob=dropout,
            pad_token_id=PAD,
            **head,
        )


def shares(settings: EhrSettings, earlier: Blueprint | None) -> tuple[float, float] | None:
    """Of `task.train`, for validation and test. None if they have files of their own."""
    if settings.valid or settings.test:
        return None
    return settings.held_out or (earlier.held_out if earlier else None) or _HELD_OUT
