"""Losses, scores and predictions, for pre-training and for an outcome."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onward import Loss
from onward.recipes.common.scores import ranking_scores
from onward.recipes.ehr.blueprint import FIRST_CODE, MASK, PAD

Batch = Mapping[str, Any]


def encode(model: Any, batch: Batch) -> Any:
    codes = batch["codes"]
    return model.bert(
        input_ids=codes,
        token_type_ids=batch["visits"],
        position_ids=batch.get("positions"),
        attention_mask=codes != PAD,
    )


def pretraining_loss(model: Any, batch: Batch) -> Loss:
    encoded, targets = encode(model, batch), batch["targets"]
    chosen = batch["places"]
    # Logits at every position would take most of the time and memory under a real vocabulary.
    logits = model.cls.predictions(encoded.last_hidden_state[chosen]).float()
    terms = {"masked_loss": F.cross_entropy(logits, targets[chosen], ignore_index=PAD, reduction="sum")}
    guesses = torch.zeros_like(targets)
    guesses[chosen] = logits.argmax(dim=1)

    outputs = {}
    for name, places in (("masked", targets != PAD), ("hidden", batch["codes"] == MASK)):
        tallies = places, places & (guesses == targets), places & (targets == FIRST_CODE)
        outputs[name] = torch.stack(tallies, dim=1).sum(dim=2)
    count, right, _ = outputs["masked"].sum(dim=0)
    log = {"masked_accuracy": right / count.clamp(min=1)}
    if model.training:
        log["mask_period"] = batch["period"].float().mean()
    if "long_stay" in batch:
        stay_logits = model.cls.seq_relationship(encoded.pooler_output).float()
        terms["stay_loss"] = F.cross_entropy(stay_logits, batch["long_stay"], reduction="sum")
        log["stay_accuracy"] = (stay_logits.argmax(dim=1) == batch["long_stay"]).float().mean()
    return Loss(terms, log, outputs)


def start_at_base_rate(model: Any, rate: float) -> None:
    """Make the classifier say `rate` for everyone, or its first steps would learn that and not the labels."""
    torch.nn.init.zeros_(model.classifier.weight)
    torch.nn.init.constant_(model.classifier.bias, math.log(rate / (1 - rate)))


def outcome_loss(model: Any, batch: Batch) -> Loss:
    logits = _outcome_logits(model, encode(model, batch))
    total = F.binary_cross_entropy_with_logits(logits, batch["label"].float(), reduction="sum")
    return Loss({"loss": total}, outputs={"logits": logits.detach(), "labels": batch["label"]})


def scores(outputs: Mapping[str, Tensor]) -> dict[str, float]:
    """Accuracies are over all positions of the split. The baseline always guesses the commonest code."""
    if "labels" in outputs:
        return ranking_scores(outputs["logits"], outputs["labels"])
    found = {}
    for name, tallies in outputs.items():
        count, right, commonest = tallies.sum(dim=0).tolist()
        found[f"{name}_accuracy"] = right / count if count else math.nan
        found[f"{name}_baseline"] = commonest / count if count else math.nan
    return found


def predictions(model: Any, batch: Batch, is_classifier: bool) -> dict[str, Any]:
    encoded, is_code = encode(model, batch), ((batch["codes"] != PAD) & (batch["codes"] != MASK))[..., None]
    columns = {"patient": batch["patient"]}
    if is_classifier:
        columns["probability"] = _outcome_logits(model, encoded).sigmoid()
    # Not the pooler, which pre-training leaves untrained where there are no stays.
    return columns | {"embedding": (encoded.last_hidden_state.float() * is_code).sum(1) / is_code.sum(1)}


def _outcome_logits(model: Any, encoded: Any) -> Tensor:
    logits: Tensor = model.classifier(model.dropout(encoded.pooler_output))
    return logits[:, 0].float()
