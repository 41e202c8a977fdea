"""Text classification with a pretrained Hugging Face encoder or fixed word vectors.

`rows` reads texts and label cells from a table. `encoder`, or `words` with `vec_file`, turns the texts into
tokens, and `examples` holds and pads them. The head is transformers' own or `lstm`. `losses` scores the
logits, and `task` joins the parts.
"""

from onward.recipes.classify.task import Classify

__all__ = ["Classify"]
