"""The task that the trainer runs."""

from collections.abc import Mapping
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

    def unused_fields(self) -> Mapping[str, str]:
        unused = {}
        if self.valid:
            unused["valid_size"] = "task.valid names the validation images"
        if self.mode == "conditional":
            unused["learn_top"] = "task.mode is conditional, whose priors come from the observed image"
        if self.mode == "conditional" and not self.condition:
            unused["encoding"] = "task.mode is conditional and task.condition is not set, so no text is read"
        if self._action in ("decode", "sample"):
            unused["input_labels"] = f"task.action is {self._action}, which reads no images"
        return unused

    def _choose_mode(self) -> Task:
        return {"single": Single, "paired": Paired, "conditional": Conditional}[self.mode](self)
