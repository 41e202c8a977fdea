"""The mode that fine-tunes a language model to give the answers in chats."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from onward import Loss, OnwardError, Task
from onward.recipes.common.cache import Mapped, fingerprint, hash_json
from onward.recipes.common.files import read_text_lines
from onward.recipes.common.settings import listed
from onward.recipes.common.summaries import counted, if_any
from onward.recipes.common.tables.table import id_columns
from onward.recipes.gpt.backbone import Backbone, finished_logits, tokens_of
from onward.recipes.gpt.chats import Row, Template, faults_of, notes_of, prepared, rows_in
from onward.recipes.gpt.chunked_loss import summed_loss
from onward.recipes.gpt.generation import LONGEST_PROMPT, generate
from onward.recipes.gpt.packing import Chat, can_pack, collated, predicting, use_packed_attention
from onward.recipes.gpt.rows import split_rows
from onward.recipes.gpt.settings import GptSettings
from onward.toolkit import Vocabulary, evaluating, to_device

_STYLE = "chats.json"


class Chats:
    """Some of a file's examples, mapped from disk."""

    def __init__(self, mapped: Mapped, chosen: NDArray[Any], backbone: Backbone) -> None:
        self._arrays, self._backbone = mapped.arrays, backbone
        self._rows, self.lengths = mapped.arrays["rows"][chosen], mapped.arrays["lengths"][chosen]
        self._ends = np.cumsum(mapped.arrays["lengths"], dtype=np.int64)[chosen]
        self.fingerprint = hash_json([mapped.fingerprint, fingerprint({"": chosen}), backbone.fingerprint])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Chat:
        own = slice(self._ends[index] - self.lengths[index], self._ends[index])
        return self._arrays["tokens"][own], self._arrays["is_target"][own]

    def describe(self, index: int) -> str:
        """Show a chat's last answer in brackets, after the end of what it answers."""
        tokens, is_target = self[index]
        start = np.flatnonzero(~is_target)[-1] + 1
        asked, answer = (
            self._backbone.encoder.decode(part.tolist(), False) for part in np.split(tokens, [start])
        )
        return f"chat {self._rows[index] + 1}: {'...' * (len(asked) > 80)}{asked[-80:]}[{answer}]"


class Questions(list[dict[str, Any]]):
    """Prompts to answer, with the columns to write beside the answers."""

    carried: dict[str, list[Any]]


class Chatting(Task):
    """Fine-tune a language model on chats, with a loss on the assistant's tokens."""

    def __init__(self, settings: GptSettings) -> None:
        self._settings = settings

    def defaults(self) -> Mapping[str, Any]:
        return {
            "epochs": 3,
            "batch_size": 8,
            "optimizer": {"lr": 2e-5, "weight_decay": 0.0, "clip": 1.0},
            "schedule": {"name": "linear", "warmup": 0.03},
        }

    def data(self, split: str) -> Chats | None:
        settings = self._settings
        own = {"valid": settings.valid, "test": settings.test}.get(split)
        if not own and split == "test":
            return None
        path = Path(own or settings.training_files[0])
        mapped = self._prepared(path) if own else self._training
        notes = notes_of(mapped)
        rows = np.arange(notes["rows"]) if own else split_rows(notes["rows"], settings).get(split)
        if rows is None:
            return None
        chats = Chats(mapped, np.flatnonzero(np.isin(mapped.arrays["rows"], rows)), self._backbone)
        if not len(chats):
            raise OnwardError(
                f"{path} leaves no chat for {split} within {self._context} tokens. Raise task.context."
            )
        limit, part = (
            f"task.context ({self._context:,} tokens)",
            f"{len(rows):,} of " * (len(rows) < notes["rows"]),
        )
        passed_over = [
            *if_any(notes["dropped"], "chat", f"of the file with no answer within {limit}"),
            *if_any(notes["cut"], "answer", f"of the file cut at {limit}"),
        ]
        settings.note_texts(
            split,
            f"{path.name}, {part}{counted(notes['rows'], 'chat')}",
            passed_over if own or split == "train" else [],
            faults_of(mapped),
            tokens=f"{chats.lengths.sum():,}, of which those in brackets are learnt",
            example=chats.describe(0),
        )
        return chats

    def lengths(self, dataset: Any) -> Sequence[int] | None:
        return dataset.lengths.tolist() if isinstance(dataset, Chats) else None

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        return {"questions": examples} if isinstance(examples[0], dict) else collated(examples, self._packs)

    def counts(self, batch: Mapping[str, Tensor]) -> dict[str, int]:
        return {"loss": len(batch["targets"])}

    def model(self) -> nn.Module:
        model: nn.Module = self._backbone.build(self._settings.transfer)
        if self._packs:
            use_packed_attention(model)
        return self._backbone.adapted(model, self._settings.lora)

    def vocabularies(self, model: Any) -> list[Vocabulary]:
        return [tokens_of(model.get_input_embeddings(), model.get_output_embeddings())]

    def initialize(self, model: Any, batch: Any) -> None:
        """Refuse a model that does more than its body and its head, which the loss calls apart."""
        chats = [(np.array(ids, np.int32), np.arange(4) > 0) for ids in ([5, 6, 7, 8], [5, 6, 9, 8])]
        device = batch["targets"].device
        with evaluating(model):
            own = model(input_ids=torch.tensor([[5, 6, 7], [5, 6, 9]], device=device), use_cache=False).logits
            with suppress(RuntimeError):
                ours = self._logits(model, predicting(model, to_device(collated(chats, self._packs), device)))
                if (ours - own.flatten(0, 1)).abs().max() <= 0.02 * own.abs().max():
                    return
        raise OnwardError(
            f"task.model is a {model.config.model_type}, whose logits this recipe cannot compute in chunks. "
            "Choose another, or train it with TRL and onward.attach."
        )

    def loss(self, model: Any, batch: Mapping[str, Any]) -> Loss:
        weights, targets = list(model.get_output_embeddings().parameters()), batch["targets"]
        nats, right = summed_loss(partial(self._logits, model), weights, predicting(model, batch), targets)
        sums = {"nats": nats.detach(), "right": right, "tokens": right.new_full((), len(targets))}
        return Loss({"loss": nats}, outputs={name: [value] for name, value in sums.items()})

    def metrics(self, outputs: Mapping[str, Any]) -> dict[str, float]:
        nats, right, tokens = (sum(map(float, outputs[name])) for name in ("nats", "right", "tokens"))
        return {"perplexity": float(np.exp(min(700, nats / tokens))), "token_accuracy": right / tokens}

    def sample(self, model: nn.Module) -> dict[str, str]:
        prompts = list(filter(None, listed(self._settings.prompts)))
        texts = [f"{each}\n\n{self._answer(model, self._question(self._asking(each)))}" for each in prompts]
        return {"answers": "\n\n----\n\n".join(texts)} if texts else {}

    def inputs(self, path: Path) -> list[dict[str, Any]]:
        settings = self._settings
        if path.name.lower().removesuffix(".gz").endswith(".txt") and not settings.separator:
            lines = filter(str.strip, read_text_lines(path, settings.encoding, LONGEST_PROMPT))
            rows = [self._asking(line) for line in lines]
        else:
            rows = list(map(self._asked_by, rows_in(path, settings)))
        questions = Questions(map(self._question, rows))
        names = list(dict.fromkeys(name for row in rows for name in row.fields))
        ids = {name: [row.fields.get(name) for row in rows] for name in id_columns(names, ())}
        questions.carried = ids | {"prompt": [question["prompt"] for question in questions]}
        example = questions[0]["prompt"] if questions else ""
        settings.note_texts("input", f"{path.name}, {counted(len(rows), 'prompt')}", [], [], example=example)
        return questions

    def predict(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, list[Any]]:
        return {"answer": [self._answer(model, question) for question in batch["questions"]]}

    def export(self, folder: Path) -> None:
        (folder / _STYLE).write_text(json.dumps({"is_plain": self._is_plain}))
        self._backbone.tokenizer.chat_template = self._template.source
        self._backbone.export(folder, self._settings.lora)

    def reopen(self, folder: Path) -> None:
        self._is_plain = json.loads((folder / _STYLE).read_text())["is_plain"]
        self._backbone = Backbone.reopened(folder, self._settings)

    def _logits(self, model: Any, hidden: Tensor) -> Tensor:
        return finished_logits(model.get_output_embeddings()(hidden).float(), model.config)

    def _asked_by(self, row: Row) -> Row:
        if row.fields.get(row.chat_key) is None:
            raise OnwardError(f"{row.where} has nothing to answer. Name the column 'prompt' or 'messages'.")
        return self._asking(row.fields["prompt"], row) if row.is_plain else row

    def _asking(self, prompt: str, row: Row | None = None) -> Row:
        """Put a bare text as the training data puts its prompts."""
        asked = prompt if self._is_plain else [{"role": "user", "content": prompt}]
        return Row(
            (row.fields if row else {}) | {"prompt": asked},
            row.where if row else f"The prompt {prompt[:30]!r}",
        )

    def _question(self, row: Row) -> dict[str, Any]:
        tokens, prompt = self._template.question(row), row.fields.get("prompt")
        if not row.is_plain:
            asked = [turn for turn in row.turns(row.chat_key) if turn["role"] != "assistant"]
            prompt = asked[-1]["content"] if asked else ""
        if len(tokens) > self._context:
            raise OnwardError(
                f"{row.where} has {len(tokens):,} tokens, and the model reads {self._context:,}. "
                "Shorten it, or raise task.context."
            )
        return {"prompt": prompt, "tokens": tokens}

    def _answer(self, model: nn.Module, question: Mapping[str, Any]) -> str:
        tokens, ends = question["tokens"], self._template.ends()
        return generate(model, self._backbone, tokens, ends, self._settings).strip()

    def _prepared(self, path: Path) -> Mapped:
        mapped = prepared(path, self._settings, self._backbone, self._context)
        if "rows" not in mapped.arrays:
            fault = f"has no answer within {self._context} tokens" if notes_of(mapped)["rows"] else "is empty"
            raise OnwardError(f"{path} {fault}. Check the file and task.context.")
        return mapped

    @property
    def _context(self) -> int:
        return self._backbone.context(self._settings.context)

    @cached_property
    def _packs(self) -> bool:
        return can_pack(self._backbone.config, self._context)

    @cached_property
    def _training(self) -> Mapped:
        return self._prepared(self._settings.training_files[0])

    @cached_property
    def _is_plain(self) -> bool:
        notes = notes_of(self._training)
        return 2 * notes["plain"] > notes["rows"]

    @cached_property
    def _template(self) -> Template:
        return Template(self._backbone)

    @cached_property
    def _backbone(self) -> Backbone:
        assert self._settings.pretrained
        return Backbone.pretrained(self._settings.pretrained, self._settings.dropout)
