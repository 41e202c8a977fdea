"""Generative pre-training, and fine-tuning in the way of Radford et al. (2018).

`backbone` is the causal model with its tokenizer. `language` trains it on the windows of a `corpus`.
`fine_tuning` turns the `rows` of a table into `sequences` and puts a `head` on them.
"""

from dataclasses import dataclass

from onward import Task
from onward.recipes.common.modes import ByMode
from onward.recipes.gpt.fine_tuning import FineTuning
from onward.recipes.gpt.language import LanguageModelling
from onward.recipes.gpt.settings import GptSettings


@dataclass
class Gpt(GptSettings, ByMode):
    """Train a causal language model on plain text, or fine-tune one to classify or to choose."""

    def _choose_mode(self) -> Task:
        return LanguageModelling(self) if self.mode == "language" else FineTuning(self)
