"""Reads chats from a file, renders them with the tokenizer's template, and marks the tokens to learn."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.cache import NOTES, Arrays, Mapped, as_lines, from_lines, mapped_arrays
from onward.recipes.common.files import digest_of, place, read_lines, require_file
from onward.recipes.common.tables import columns_among, read_table
from onward.recipes.gpt.backbone import Backbone
from onward.recipes.gpt.settings import GptSettings

_KEYS = "messages", "prompt", "completion", "tools", "system"
_ROLES = "system", "developer", "user", "assistant", "tool", "function", "ipython", "observation"
_FORMS = (
    'Give each row a "prompt" and a "completion", or '
    '"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].'
)
# For a model that has none.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
# Some templates write today's date, which a resume must not change.
_FIXED_DAY = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{datetime(2024, 7, 26):%{code}}')" for code in "YymdbBaAHMS")
    + " }}{% endmacro %}\n"
)


class Row(NamedTuple):
    """One record of a file, under lower-case keys."""

    fields: dict[str, Any]
    where: str

    @property
    def chat_key(self) -> str:
        return "prompt" if self.fields.get("messages") is None and "prompt" in self.fields else "messages"

    @property
    def is_plain(self) -> bool:
        """A prompt that is a text is joined to its completion as it is, as TRL does."""
        return self.chat_key == "prompt" and isinstance(self.fields["prompt"], str)

    def turns(self, key: str) -> list[dict[str, Any]]:
        turns = self.fields.get(key)
        if not isinstance(turns, list) or not turns or not all(isinstance(each, Mapping) for each in turns):
            raise OnwardError(
                f"{self.where}: {key!r} is {'missing' if turns is None else 'no list of turns'}. {_FORMS}"
            )
        # Parquet gives each turn the keys of all.
        turns = [{name: value for name, value in turn.items() if value is not None} for turn in turns]
        for number, turn in enumerate(turns, 1):
            if not isinstance(turn.get("role"), str) or not (
                isinstance(turn.get("content"), str) or turn.get("tool_calls")
            ):
                raise OnwardError(
                    f"{self.where}: turn {number} of {key!r} lacks a role, or a text as its content. {_FORMS}"
                )
        turns = [{"content": "", **turn, "role": turn["role"].strip().lower()} for turn in turns]
        system = self.fields.get("system") if key == self.chat_key and turns[0]["role"] != "system" else None
        return [{"role": "system", "content": str(system)}, *turns] if system else turns

    def oddities(self) -> list[str]:
        """Say what would be learnt as it is, but looks like a mistake."""
        if self.is_plain:
            found = {"an empty completion": not str(self.fields["completion"]).strip()}
            found["a 'system' beside a prompt that is a text, which has no place for it"] = bool(
                self.fields.get("system")
            )
        else:
            keys = ["prompt", "completion"] if self.chat_key == "prompt" else ["messages"]
            turns = [turn for key in keys for turn in self.turns(key)]
            found = {f"the role {turn['role']!r}": turn["role"] not in _ROLES for turn in turns}
            answers = (turn for turn in turns if turn["role"] == "assistant")
            found["an empty answer"] = any(not (t["content"].strip() or t.get("tool_calls")) for t in answers)
        return [what for what, is_there in found.items() if is_there]


class Rendered(NamedTuple):
    """A text to train on, and the stretches of its characters that are learnt."""

    text: str
    answers: list[tuple[int, int]]
    is_plain: bool


def rows_in(path: Path, settings: GptSettings) -> Iterator[Row]:
    """JSON Lines are read a line at a time, and their rows may have different keys."""
    require_file(path)
    if path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")):
        for number, line in enumerate(read_lines(path, settings.encoding), 1):
            if line.strip():
                yield Row(_parsed(line, place(path, number)), place(path, number))
        return
    options: Any = {name: getattr(settings, name) for name in ("separator", "encoding", "sheet")}
    if not (keys := sorted(columns_among(path, _KEYS, **options))):
        raise OnwardError(f"{path} has no column 'messages' or 'prompt'. {_FORMS}")
    table = read_table(path, {key: key for key in keys}, with_ids=True, **settings.table_options)
    for row, cells in enumerate(zip(*table.columns, strict=True)):
        ids = {name: column[row] for name, column in table.ids.items()}
        yield Row(ids | dict(zip(keys, map(_opened, cells), strict=True)), table.where(row))


def _opened(cell: Any) -> Any:
    """Read a list of turns that a CSV or a workbook holds as JSON."""
    with suppress(ValueError, RecursionError):
        if isinstance(cell, str) and re.match(r'\s*\[\s*\{.*"role"', cell, re.DOTALL):
            return json.loads(cell)
    return cell


def _parsed(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()  # which refuses half of a character
    except (ValueError, RecursionError) as error:
        raise OnwardError(
            f"{where} is not valid JSON ({error}). Each line must hold one whole object."
        ) from None
    if not isinstance(record, dict):
        raise OnwardError(f"{where} is not a JSON object. {_FORMS}")
    return {key.strip().lower(): value for key, value in record.items()}


class Template:
    """Turns chats into the texts and tokens that a model reads."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone, self._tokenizer = backbone, backbone.tokenizer
        if self._tokenizer.eos_token is None:
            raise OnwardError(
                "task.model has no end-of-text token, so its answers could not end. Choose another."
            )
        self.source = self._tokenizer.chat_template or _PLAIN_TEMPLATE

    def examples(self, row: Row) -> list[Rendered]:
        """Give one text, or one for each answer if the template rewrites earlier turns."""
        if row.is_plain:
            prompt, completion, end = (
                row.fields["prompt"],
                row.fields.get("completion"),
                self._tokenizer.eos_token,
            )
            if not isinstance(completion, str | int | float):
                raise OnwardError(f"{row.where}: 'prompt' is a text, and 'completion' is not. {_FORMS}")
            text = f"{prompt}{str(completion).removesuffix(end)}{end}"
            return [Rendered(text, [(len(prompt), len(text))], is_plain=True)]
        is_split = row.chat_key == "prompt"
        given = row.turns("prompt") if is_split else []
        turns = given + row.turns("completion" if is_split else "messages")
        answers = []
        for number in range(max(1, len(given)), len(turns)):
            if turns[number]["role"] == "assistant":
                asked, answered = (
                    self._text(row, turns[:number], True),
                    self._text(row, turns[: number + 1], False),
                )
                answers.append(Rendered(answered, [(_alike(asked, answered), len(answered))], False))
        if not answers:
            roles = ", ".join(dict.fromkeys(turn["role"] for turn in turns))
            raise OnwardError(f"{row.where} has no answer to learn: its roles are {roles}. {_FORMS}")
        if all(answers[-1].text.startswith(each.text) for each in answers):
            return [answers[-1]._replace(answers=[each.answers[0] for each in answers])]
        return answers

    def question(self, row: Row) -> list[int]:
        """Give the tokens after which the model is to answer. A last turn of its own is left out."""
        if row.is_plain:
            return list(self._backbone.encoder.encode(row.fields["prompt"]).ids) or [
                self._tokenizer.eos_token_id
            ]
        turns = row.turns(row.chat_key)
        is_answered = len(turns) > 1 and turns[-1]["role"] == "assistant"
        return self._backbone.encode([self._text(row, turns[:-1] if is_answered else turns, True)])[0]

    def ends(self) -> set[int]:
        """Find the tokens that end an answer: the end of text, and what the template puts after a turn."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<answer>"}]
        after = self._text(Row({}, "task.model"), turns, False).rpartition("<answer>")[2]
        added = self._backbone.encoder.get_added_tokens_decoder()
        special = [token for token in self._backbone.encode([after])[0] if token in added]
        return {self._tokenizer.eos_token_id, *special[:1]}

    def tokens(self, example: Rendered) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """Give the ids, and which are targets. A template writes the special tokens itself."""
        encoded = self._backbone.encoder.encode(example.text, add_special_tokens=example.is_plain)
        ends = np.maximum.accumulate(np.array(encoded.offsets).reshape(-1, 2)[:, 1])
        # A token that reaches into an answer is part of it.
        is_target = np.searchsorted(np.ravel(example.answers), ends) % 2 == 1
        is_target[0] = False
        return np.array(encoded.ids, np.int32), is_target

    def _text(self, row: Row, turns: list[dict[str, Any]], asks: bool) -> str:
        tools, tokenizer = row.fields.get("tools"), self._tokenizer
        try:
            tools = (json.loads(tools) if isinstance(tools, str) and tools else tools) or None
            source = tokenizer.get_chat_template(tools=tools) if tokenizer.chat_template else self.source
            options = {"tools": tools, "tokenize": False, "add_generation_prompt": asks}
            return str(tokenizer.apply_chat_template(turns, chat_template=_FIXED_DAY + source, **options))
        except Exception as error:  # a template may raise anything
            raise OnwardError(f"{row.where}: the model's chat template refuses this chat: {error}") from None


def _alike(first: str, second: str) -> int:
    """Count the characters with which both begin."""
    if second.startswith(first):
        return len(first)
    return next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))


def prepared(path: Path, settings: GptSettings, backbone: Backbone, context: int) -> Mapped:
    """Tokenise a file once. Its examples lie end to end, each with its length and the number of its row."""
    require_file(path)
    template, tokenizer = Template(backbone), backbone.tokenizer
    key = [digest_of(path), path.name, settings.table_options, context, backbone.encoder.to_str()]
    key += [template.source, tokenizer.special_tokens_map]
    return mapped_arrays("chats-1", key, lambda: _pieces(rows_in(path, settings), template, context))


def _pieces(rows: Iterator[Row], template: Template, context: int) -> Iterator[Arrays]:
    notes, faults = Counter[str](), dict[str, str]()
    for number, row in enumerate(rows):
        notes.update(rows=1, plain=int(row.is_plain))
        examples = template.examples(row)
        for what in row.oddities() if len(faults) < 8 else ():
            faults.setdefault(what, f"{row.where} has {what}. Correct or remove such rows.")
        for example in examples:
            tokens, is_target = template.tokens(example)
            if not len(targets := np.flatnonzero(is_target[:context])):
                notes["dropped"] += 1
                continue
            notes["cut"] += bool(is_target[context:].any())
            length = targets[-1] + 1
            yield {
                "tokens": tokens[:length],
                "is_target": is_target[:length],
                "lengths": np.array([length], np.int32),
                "rows": np.array([number], np.int64),
            }
    yield {NOTES: as_lines(notes, list(faults.values()))}


def notes_of(mapped: Mapped) -> Counter[str]:
    """Count a file's `rows`, the `plain` ones, and the examples `cut` or `dropped` for their length."""
    return Counter(from_lines(mapped.arrays, NOTES)[0])


def faults_of(mapped: Mapped) -> list[str]:
    return list(from_lines(mapped.arrays, NOTES)[1])
