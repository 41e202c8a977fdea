"""What a new run takes from the runs that `init.state` names, besides the optimizer's state and step."""

from typing import Any

import torch

from onward.data.plan import fingerprint
from onward.trainer.callbacks.validation import carried_validation_state
from onward.trainer.config.settings import Settings
from onward.trainer.train_state import TrainState
from onward.trainer.warm_start.progress import SourceRuns

_COUNTS = ("tokens", "skipped_steps")


class Carried:
    def __init__(self, parts: TrainState, settings: Settings, scaler: torch.GradScaler | None) -> None:
        """Fills the moving average and the scaler."""
        self.state: dict[Any, Any] = {}
        """What `run.state` begins with."""
        self.report = ""
        if not parts.start:
            return
        sources, taken = SourceRuns(settings.init, parts.start.step), []
        if parts.average and sources.give_average(parts.average, parts.model):
            taken.append("the moving average")
        if scaler and sources.give_loss_scale(scaler):
            taken.append("the loss scale")
        for state, validated_on in sources.trainer_states()[:1]:
            valid = fingerprint(parts.data["valid"]) if "valid" in parts.data else None
            # Another model's score, or one on other data, is no record to beat.
            is_comparable = valid == validated_on and parts.start.is_whole and len(settings.init) == 1
            self.state = {key: state[key] for key in _COUNTS if key in state}
            self.state |= carried_validation_state(state, parts.optimizer_groups, is_comparable)
        for optimizer_group in parts.optimizer_groups:
            if drops := optimizer_group.drops(self.state):
                taken.append(
                    f"{drops} drop{'s' * (drops > 1)} of {optimizer_group.column('lr')} on a plateau"
                )
        if taken:
            self.report = f"\n  Also taken: {', '.join(taken)}."
