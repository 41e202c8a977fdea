"""Generative pre-training, and fine-tuning in the way of Radford et al. (2018).

`backbone` is the causal model with its tokenizer. `language` trains it on the windows of a `corpus`.
`fine_tuning` turns the `rows` of a table into `sequences` and puts a `head` on them. `task` picks the mode.
"""

from onward.recipes.gpt.task import Gpt

__all__ = ["Gpt"]
