"""Neural machine translation, from parallel text to BLEU.

A `vocabulary` turns the lines of `files` into a `corpus`, and that into `batches`. The `translator` joins the
encoders and decoders of `transformer` and `lstm`, and `search` translates with it. The `adversary` swaps
source words to mislead it.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import onward
from onward import Loss, OnwardError, Task
from onward.recipes.common import needed
from onward.recipes.common.stored import read_facts, write_facts
from onward.recipes.translate.adversary import Adversary
from onward.recipes.translate.batches import Batch, Source, Target, pad_batch
from onward.recipes.translate.corpus import Pair, Pairs, Sources
from onward.recipes.translate.files import TextFile
from onward.recipes.translate.search import Found, Rules, beam_search
from onward.recipes.translate.settings import AdversarySettings, Architecture, TranslateSettings
from onward.recipes.translate.translator import Translator
from onward.recipes.translate.vocabulary import Languages, piece_names
from onward.toolkit import Vocabulary, to_device

_SAMPLES = 5


@dataclass
class Translate(TranslateSettings, Task):
    """Translate with a Transformer or an LSTM, learnt from line-aligned files."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._is_reopened = False
        self._chosen: Languages | None = None
        self._adversaries: dict[str, Adversary] = {}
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
        files = self._files(split)
        if split == "train" and not self._chosen:  # from the same objects, which hash each file once
            self._chosen = Languages.choose(self, files)
        attacker = self._adversary.fingerprint if self.adversary or self.attack else ""
        pairs = Pairs(split, files, self, self._languages, attacker)
        if split == "valid":
            self._examples = [pairs[index] for index in range(min(_SAMPLES, len(pairs)))]
        return pairs

    def inputs(self, path: Path) -> Sources:
        return Sources(TextFile(Path(path), self.encoding), self, self._languages)

    def unused_fields(self) -> dict[str, str]:
        unused = self._unused
        if self.vocabulary_from or self.members:
            giver = "vocabulary_from" if self.vocabulary_from else "members"
            unused |= dict.fromkeys(
                self._languages.contradicted(self), f"task.{giver} brings another vocabulary"
            )
        if not (self.attack or (self.adversary and not self._is_reopened)):
            unused |= dict.fromkeys(["adversary", "alternatives"], "no adversary is at work")
        return unused

    def lengths(self, dataset: Pairs | Sources) -> Any:
        return dataset.lengths

    def collate(self, examples: list[Pair]) -> Batch:
        return pad_batch(examples)

    def counts(self, batch: Batch) -> dict[str, int]:
        assert batch.target
        count = len(batch.target.previous if self.per_sentence else batch.target.ids)
        return {"clean": count} | ({"adversarial": count} if self.adversary else {})

    def model(self) -> nn.Module:
        if not self._is_reopened:
            for path in self.members:
                _require_built_alike(Path(path), self._architecture, self._unused)
        return Translator(self, self._languages)

    def vocabularies(self, model: Translator) -> list[Vocabulary]:
        cure = "Add task.vocabulary_from, with that run or export."
        return [
            Vocabulary(
                "tokens",
                [*(member.get_submodule(f"{side}_words") for member in model.members), model.vocabularies],
                partial(piece_names, side),
                cure,
            )
            for side in Languages._fields
        ]

    def loss(self, model: Translator, batch: Batch) -> Loss:
        source, target = batch.source, batch.target
        assert target
        _refuse_fsdp(model)
        logits = model(source, target)
        if self.ensemble:
            logits = torch.stack(
                [w * m(source, target).log_softmax(1) for m, w in self._ensemble(model)]
            ).sum(0)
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
        write_facts(folder, "translate", self._architecture)

    def reopen(self, folder: Path) -> None:
        self._chosen, self._is_reopened = Languages.stored_in(folder), True

    def _summed(self, logits: Tensor, target: Target) -> Tensor:
        losses = cross_entropy(logits, target.ids, reduction="none", label_smoothing=self.label_smoothing)
        return (losses * target.weights).sum()

    def _outputs(self, model: Translator, batch: Batch, logits: Tensor) -> dict[str, Any]:
        target = batch.target
        assert target
        outputs: dict[str, Any] = {"tokens": target.by_sentence(torch.ones_like(target.ids)).sum(1)}
        outputs |= {"references": batch.references} if batch.beam else {}
        versions = {"": (batch.source, logits)}
        if self.attack:
            misleading = self._adversary.attack(model, batch.source, target)
            versions["_attacked"] = misleading, model(misleading, target)
        for ending, (source, own) in versions.items():
            nats = cross_entropy(own, target.ids, reduction="none")
            outputs[f"nats{ending}"] = target.by_sentence(nats).sum(1)
            outputs |= {f"texts{ending}": self._texts(model, source, batch.beam)} if batch.beam else {}
        return outputs

    def _texts(self, model: Translator, source: Source, beam: int) -> list[str]:
        return [self._languages.target.text(found.ids) for found in self._search(model, source, beam)]

    def _search(self, model: Translator, source: Source, beam: int) -> list[Found]:
        rules = Rules(beam, self.length_penalty, self.word_reward, self.unknown_reward, self.output_ratio)
        return beam_search(self._ensemble(model), source, rules)

    def _ensemble(self, model: Translator) -> list[tuple[Translator, float]]:
        models = [model, *(other.to(model.vocabularies.device) for other in self._others)]
        weights = self.ensemble_weights or [1.0] * len(models)
        return [(each, weight / sum(weights)) for each, weight in zip(models, weights, strict=True) if weight]

    @cached_property
    def _others(self) -> list[Any]:
        for path in self.ensemble:
            if Languages.stored_in(Path(path)).fingerprint != self._languages.fingerprint:
                raise OnwardError(
                    f"{path} has another vocabulary. Train all of an ensemble with one task.vocabulary_from."
                )
        return [onward.load(path) for path in self.ensemble]

    def _files(self, split: str) -> list[TextFile]:
        return [TextFile(Path(path), self.encoding) for path in getattr(self, split)]

    @property
    def _languages(self) -> Languages:
        self._chosen = self._chosen or Languages.choose(self, self._files("train"))
        return self._chosen

    @property
    def _adversary(self) -> Adversary:
        """One for each of its settings, which a phase may change."""
        if (key := repr((self.adversary, self.alternatives))) not in self._adversaries:
            alternatives = Path(self.alternatives) if self.alternatives else None
            settings = self.adversary or AdversarySettings()
            self._adversaries[key] = Adversary(settings, self._languages, alternatives, self.encoding)
        return self._adversaries[key]


def _require_built_alike(member: Path, ours: Architecture, unused: Collection[str]) -> None:
    theirs = read_facts(member, "translate", Architecture, str(member))
    if differences := {(name, value) for name, value in set(theirs) - set(ours) if name not in unused}:
        name, value = min(differences)
        raise OnwardError(f"{member} has task.{name}={value}. Set the same: all members are built alike.")


def _refuse_fsdp(model: Translator) -> None:
    """The model is sharded after it is built, so `loss` is the first place that can tell."""
    if hasattr(model.get_submodule("members.0.encoder.layers.0"), "unshard"):
        raise OnwardError(
            "translate does not go with parallel=fsdp, whose processes would have to decode in step. "
            "Use parallel=replicate."
        )
