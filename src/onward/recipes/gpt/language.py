"""The mode that learns to predict the next token of plain text."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from onward import Loss, OnwardError, Task
from onward.recipes.common.checks import structure_fault
from onward.recipes.common.files import read_text_lines
from onward.recipes.common.settings import listed
from onward.recipes.common.summaries import counted, first_few, if_any
from onward.recipes.gpt.backbone import Backbone, tokens_of
from onward.recipes.gpt.corpus import Corpus, Files, Windows
from onward.recipes.gpt.generation import LONGEST_PROMPT, generate
from onward.recipes.gpt.settings import GptSettings
from onward.toolkit import Vocabulary

_NO_TARGET = -100


class LanguageModelling(Task):
    """Train a model to predict the next token of plain text."""

    def __init__(self, settings: GptSettings) -> None:
        self._settings = settings

    def defaults(self) -> Mapping[str, Any]:
        return {
            "epochs": 3,
            "batch_size": 16,
            "optimizer": {
                "lr": 5e-5 if self._settings.pretrained else 1e-3,
                "weight_decay": 0.01,
                "clip": 1.0,
            },
            "schedule": {"name": "cosine", "warmup": 0.02},
        }

    def data(self, split: str) -> Windows | None:
        settings = self._settings
        if path := {"valid": settings.valid, "test": settings.test}.get(split):
            corpus: Corpus | None = Corpus(Files([Path(path)], settings.encoding))
        else:
            corpus = None if split == "test" else self._training_file_parts.get(split)
        if corpus is None:
            return None
        windows, files = corpus.windows(self._backbone, self._context), corpus.files
        counts, names = self._backbone.counts(windows.tokens), first_few(path.name for path in files.paths)
        size = counted(files.characters, "character")
        if corpus.characters < files.characters:
            size = f"the {'last' if corpus.start else 'first'} {corpus.characters:,} of {size}"
        settings.note_texts(
            split,
            f"{names}, {size}",
            [],
            [files.fault(), counts.fault(files.paths[0], is_scored=True)],
            tokens=f"{counts}, in {counted(len(windows), 'window')} of {self._context:,}",
            example=windows.describe(0),
        )
        return windows

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        if isinstance(examples[0], str):
            return {"prompts": examples}
        windows, characters = zip(*examples, strict=True)
        # No mask is needed: padding is on the right, where no real token looks.
        return {
            "inputs": pad_sequence([window[:-1] for window in windows], True),
            "targets": pad_sequence([window[1:] for window in windows], True, _NO_TARGET),
            "characters": torch.tensor(characters),
        }

    def counts(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": (batch["targets"] != _NO_TARGET).sum()}

    def model(self) -> nn.Module:
        return self._backbone.adapted(self._backbone.build(self._settings.transfer), self._settings.lora)

    def vocabularies(self, model: Any) -> list[Vocabulary]:
        return [tokens_of(model.get_input_embeddings(), model.get_output_embeddings())]

    def loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Loss:
        logits, targets = model(input_ids=batch["inputs"], use_cache=False).logits, batch["targets"]
        losses = cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        nats = losses.view_as(targets).sum(1)
        outputs = {
            "nats": nats.detach(),
            "tokens": (targets != _NO_TARGET).sum(1),
            "characters": batch["characters"],
        }
        return Loss({"loss": nats.sum()}, outputs=outputs)

    def metrics(self, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        nats, tokens, characters = (outputs[name].double().sum() for name in ("nats", "tokens", "characters"))
        return {"perplexity": float((nats / tokens).exp()), "nats_per_character": float(nats / characters)}

    def sample(self, model: nn.Module) -> dict[str, str]:
        texts = [prompt + self._continue(model, prompt) for prompt in listed(self._settings.prompts)]
        return {"text": "\n\n----\n\n".join(texts)} if texts else {}

    def inputs(self, path: Path) -> list[str]:
        prompts = list(read_text_lines(path, self._settings.encoding, LONGEST_PROMPT))
        # An empty line asks for a sample with no prompt, but those after the last prompt are an editor's.
        last = max((i for i, prompt in enumerate(prompts) if prompt.strip()), default=len(prompts))
        prompts, after = prompts[: last + 1], prompts[last + 1 :]
        self._settings.note_texts(
            "input",
            f"{path.name}, {counted(len(prompts), 'prompt')}",
            if_any(len(after), "line", "with nothing, at the end"),
            [structure_fault(path, prompts, "Give a plain file with a prompt on each line.")],
            example="".join(prompts[:1]),
        )
        return prompts

    def predict(self, model: nn.Module, batch: Mapping[str, list[str]]) -> dict[str, list[str]]:
        prompts = batch["prompts"]
        return {"prompt": prompts, "continuation": [self._continue(model, prompt) for prompt in prompts]}

    def export(self, folder: Path) -> None:
        self._backbone.export(folder, self._settings.lora)

    def reopen(self, folder: Path) -> None:
        self._backbone = Backbone.reopened(folder, self._settings)

    def _continue(self, model: nn.Module, prompt: str) -> str:
        backbone, end = self._backbone, self._backbone.tokenizer.eos_token_id
        tokens = backbone.encode([prompt])[0] or [backbone.encode(["."])[0][0] if end is None else end]
        return generate(model, backbone, tokens, [end], self._settings)

    @property
    def _context(self) -> int:
        return self._backbone.context(self._settings.context)

    @cached_property
    def _backbone(self) -> Backbone:
        settings = self._settings
        if settings.pretrained:
            return Backbone.pretrained(settings.pretrained, settings.dropout)
        return Backbone.new(settings, self._training_file_parts["train"].tokenizer(settings.vocabulary))

    @cached_property
    def _training_file_parts(self) -> dict[str, Corpus]:
        files = Files(self._settings.training_files, self._settings.encoding)
        held_out = self._settings.valid_count(files.characters)
        if held_out >= files.characters:
            cure = "Lower task.valid_size." if files.characters else "Check that it is the right file."
            raise OnwardError(
                f"{files.paths[0]} leaves no text to train on ({files.characters} characters). {cure}"
            )
        cut = files.characters - held_out
        return {"train": Corpus(files, 0, cut)} | ({"valid": Corpus(files, cut)} if held_out else {})
