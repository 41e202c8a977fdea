"""Normalising flows for images and volumes: Glow, two of them in a pair, and DUAL-GLOW.

`images` reads arrays and `pictures`, `data` splits them and adds the `labels`, and `pixels` dequantises them.
A `flow` of `steps` and `convolutions` maps them to latents, to which `models` adds the priors. `single`,
`paired` and `conditional` are the modes, over what they share in `mode`, and `task` picks one.
"""

from onward.recipes.glow.task import Glow

__all__ = ["Glow"]
