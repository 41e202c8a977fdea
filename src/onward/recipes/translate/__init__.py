"""Neural machine translation, from parallel text to BLEU.

A `vocabulary` turns the lines of `files` into a `corpus`, and that into `batches`. The `translator` joins
`characters` with the encoders and decoders of `transformer` and `lstm`. `search` translates with it. The
`adversary` swaps source words to lower one of its `criteria`. `task` joins the parts.
"""

from onward.recipes.translate.task import Translate

__all__ = ["Translate"]
