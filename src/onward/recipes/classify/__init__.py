"""Text classification with a pretrained Hugging Face encoder.

`rows` reads texts and label cells from a table, `labels` turns the cells into targets, `encoder` turns the
texts into tokens, `examples` holds and pads them, `losses` scores the logits, and `task` joins the parts.
"""

from onward.recipes.classify.task import Classify

__all__ = ["Classify"]
