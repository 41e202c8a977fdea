"""Generative pre-training, and fine-tuning in the way of Radford et al. (2018).

`backbone` is the causal model with its tokenizer. `language` trains it on the windows of a `corpus`.
`fine_tuning` turns the `rows` of a table into `sequences` and puts a `head` on them. `chatting` learns the
answers of `chats`, with `packing` and a `chunked_loss`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from onward import Task
from onward.recipes.common.lora import with_lora_defaults
from onward.recipes.common.modes import ByMode
from onward.recipes.gpt.chatting import Chatting
from onward.recipes.gpt.fine_tuning import FineTuning
from onward.recipes.gpt.language import LanguageModelling
from onward.recipes.gpt.settings import GptSettings


@dataclass
class Gpt(GptSettings, ByMode):
    """Train a causal language model on plain text, or fine-tune one to chat, to classify or to choose."""

    def _choose_mode(self) -> Task:
        modes: dict[str, Any] = {"language": LanguageModelling, "chat": Chatting}
        return cast(Task, modes.get(self.mode, FineTuning)(self))

    def defaults(self) -> Mapping[str, Any]:
        usual = self._mode.defaults()
        return with_lora_defaults(usual) if self.lora else usual
