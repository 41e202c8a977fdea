"""The task that the trainer runs."""

from dataclasses import dataclass

from onward import Task
from onward.recipes.common.modes import ByMode
from onward.recipes.glow.conditional import Conditional
from onward.recipes.glow.paired import Paired
from onward.recipes.glow.settings import GlowSettings
from onward.recipes.glow.single import Single


@dataclass
class Glow(GlowSettings, ByMode):
    """Model images with a normalising flow: alone, in pairs, or one given another."""

    def _choose_mode(self) -> Task:
        return {"single": Single, "paired": Paired, "conditional": Conditional}[self.mode](self)
