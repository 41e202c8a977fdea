"""Normalising flows for images and volumes: Glow, two of them in a pair, and DUAL-GLOW.

`images` reads arrays and pictures, `data` splits them and adds the `labels`, and `pixels` dequantises them.
`models` builds flows and their priors out of `layers`, and `modes` has the task for each `task.mode`.
"""

from dataclasses import dataclass

from onward import Task
from onward.recipes.common.modes import ByMode
from onward.recipes.glow.modes import Conditional, Paired, Single
from onward.recipes.glow.settings import GlowSettings


@dataclass
class Glow(GlowSettings, ByMode):
    """Model images with a normalising flow: alone, in pairs, or one given another."""

    def _choose_mode(self) -> Task:
        return {"single": Single, "paired": Paired, "conditional": Conditional}[self.mode](self)
