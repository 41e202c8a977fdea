"""The task that the trainer runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import onward
from onward.errors import OnwardError
from onward.recipes.extras import needed
from onward.recipes.translate.adversary import Adversary
from onward.recipes.translate.batches import Batch, Source, Target, pad_batch
from onward.recipes.translate.corpus import Pair, Pairs, Sources
from onward.recipes.translate.languages import Languages
from onward.recipes.translate.search import Found, Rules, beam_search
from onward.recipes.translate.settings import AdversarySettings, TranslateSettings
from onward.recipes.translate.translator import Translator, mark_of
from onward.record.progress import say
from onward.training.devices import to_device
from onward.training.task import Loss, Task

_SAMPLES = 5


@dataclass
class Translate(TranslateSettings, Task):
    """Translate with a Transformer or an LSTM, learnt from line-aligned files."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._is_reopened = self._has_checked_ids = False
        self._examples: list[Pair] = []

    def defaults(self) -> Mapping[str, Any]:
        return {
            "epochs": 20,
            "batch_size": None,
            "max_tokens": 2048,
            "optimizer": {"lr": 1e-3, "betas": [0.9, 0.98], "weight_decay": 0.01, "clip": 1.0},
            "schedule": {"name": "inverse_sqrt", "warmup": 1000},
            "eval": {"best": "bleu" if self.valid_beam else "loss"},
            "init": [
                {"from": str(path), "only": "members.0.*", "rename": {"members.0.*": f"members.{number}.*"}}
                for number, path in enumerate(self.members)
            ],
        }

    def data(self, split: str) -> Pairs | None:
        if self.ensemble and not self._is_reopened:
            raise OnwardError(
                "task.ensemble is for `onward predict` and `onward eval`. To train, see task.members."
            )
        if not getattr(self, split):
            return None
        needed("sacrebleu", "translate")  # now, and not after the first epoch
        is_attacked = self.adversary or self.attack
        pairs = Pairs(split, self, self._languages, self._adversary.fingerprint if is_attacked else "")
        if split == "valid":
            self._examples = [pairs[index] for index in range(min(_SAMPLES, len(pairs)))]
        if split == "train":
            sizes = " and ".join(f"{len(side):,}" for side in self._languages)
            say(f"{len(pairs):,} pairs to train on, with vocabularies of {sizes}.")
        return pairs

    def inputs(self, path: Path) -> Sources:
        return Sources(Path(path), self, self._languages)

    def lengths(self, dataset: Pairs | Sources) -> Any:
        return dataset.lengths

    def collate(self, examples: list[Pair]) -> Batch:
        return pad_batch(examples)

    def counts(self, batch: Batch) -> dict[str, int]:
        assert batch.target
        count = len(batch.target.previous if self.per_sentence else batch.target.ids)
        return {"clean": count} | ({"adversarial": count} if self.adversary else {})

    def model(self) -> nn.Module:
        return Translator(self, self._languages)

    def loss(self, model: Translator, batch: Batch) -> Loss:
        source, target = batch.source, batch.target
        assert target
        if not self._has_checked_ids:
            self._require_same_ids(
                model,
                "The first weights were",
                "Add task.vocabulary_from, with the run or export that init.from names.",
            )
            self._has_checked_ids = True
        logits = model(source, target)
        clean = self._summed(logits, target)
        if not model.training:
            return Loss({"clean": clean}, outputs=self._outputs(model, batch, logits))
        if not self.adversary:
            return Loss({"clean": clean})
        weight = self.adversary.weight * (onward.now().epoch >= self.adversary.warmup_epochs)
        if not weight:
            return Loss({"clean": clean, "adversarial": torch.zeros_like(clean)})
        misled = self._summed(model(self._adversary.attack(model, source, target), target), target)
        return Loss({"clean": (1 - weight) * clean, "adversarial": weight * misled})

    def metrics(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        scores: dict[str, Any] = {}
        bleu = needed("sacrebleu", "translate").BLEU(tokenize=self.bleu_tokenizer, force=True)
        for ending in ("", "_attacked") if self.attack else ("",):
            nats = outputs[f"nats{ending}"].double().sum() / outputs["tokens"].sum()
            scores[f"perplexity{ending}"] = float(nats.exp())
            if "references" in outputs:
                scores[f"bleu{ending}"] = bleu.corpus_score(
                    outputs[f"texts{ending}"], [outputs["references"]]
                ).score
        if "bleu_attacked" in scores:
            scores["bleu_drop"] = scores["bleu"] - scores["bleu_attacked"]
        return scores | ({"signature": str(bleu.get_signature())} if "bleu" in scores else {})

    def sample(self, model: Translator) -> dict[str, list[str]]:
        if not (pairs := self._examples):
            return {}
        source = to_device(pad_batch(pairs).source, model.vocabularies.device)
        texts = self._texts(model, source, self.beam)
        originals = (self._languages.source.text(pair.source) for pair in pairs)
        return {
            "translations": [f"{original}\n{text}\n" for original, text in zip(originals, texts, strict=True)]
        }

    def predict(self, model: Translator, batch: Batch) -> dict[str, Sequence[Any]]:
        has_words = (batch.source.ids.count_nonzero(1) > 1).tolist()
        found = self._search(model, batch.source, self.beam)
        return {
            "translation": [
                self._languages.target.text(f.ids) * has for f, has in zip(found, has_words, strict=True)
            ],
            "score": [f.score if has else None for f, has in zip(found, has_words, strict=True)],
        }

    def export(self, folder: Path) -> None:
        self._languages.write(folder)

    def reopen(self, folder: Path) -> None:
        self._languages, self._is_reopened = Languages.stored_in(folder), True

    def _summed(self, logits: Tensor, target: Target) -> Tensor:
        losses = cross_entropy(logits, target.ids, reduction="none", label_smoothing=self.label_smoothing)
        return (losses * target.weights).sum()

    def _outputs(self, model: Translator, batch: Batch, logits: Tensor) -> dict[str, Any]:
        target = batch.target
        assert target
        outputs: dict[str, Any] = {"tokens": _by_sentence(torch.ones_like(target.ids), target)}
        outputs |= {"references": batch.references} if batch.beam else {}
        versions = {"": (batch.source, logits)}
        if self.attack:
            misleading = self._adversary.attack(model, batch.source, target)
            versions["_attacked"] = misleading, model(misleading, target)
        for ending, (source, own) in versions.items():
            outputs[f"nats{ending}"] = _by_sentence(cross_entropy(own, target.ids, reduction="none"), target)
            outputs |= {f"texts{ending}": self._texts(model, source, batch.beam)} if batch.beam else {}
        return outputs

    def _texts(self, model: Translator, source: Source, beam: int) -> list[str]:
        return [self._languages.target.text(found.ids) for found in self._search(model, source, beam)]

    def _search(self, model: Translator, source: Source, beam: int) -> list[Found]:
        models = [model, *(other.to(source.ids.device) for other in self._others)]
        weights = self.ensemble_weights or [1.0] * len(models)
        rules = Rules(beam, self.length_penalty, self.word_reward, self.unknown_reward, self.output_ratio)
        return beam_search(
            [(m, w / sum(weights)) for m, w in zip(models, weights, strict=True) if w], source, rules
        )

    def _require_same_ids(self, model: nn.Module, what: str, cure: str) -> None:
        if not isinstance(model, Translator) or not torch.equal(
            model.vocabularies.cpu(), mark_of(self._languages)
        ):
            raise OnwardError(
                f"{what} learnt with another vocabulary, so that each id stands for another word. {cure}"
            )

    @cached_property
    def _others(self) -> list[Any]:
        others = [onward.load(path) for path in self.ensemble]
        for path, other in zip(self.ensemble, others, strict=True):
            self._require_same_ids(
                other, f"{path} was", "Train all of an ensemble with the same task.vocabulary_from."
            )
        return others

    @cached_property
    def _languages(self) -> Languages:
        return Languages.choose(self)

    @cached_property
    def _adversary(self) -> Adversary:
        alternatives = Path(self.alternatives) if self.alternatives else None
        return Adversary(self.adversary or AdversarySettings(), self._languages, alternatives, self.encoding)


def _by_sentence(values: Tensor, target: Target) -> Tensor:
    table = values.new_zeros(target.previous.numel()).index_copy(0, target.places, values)
    return table.view_as(target.previous).sum(1)
