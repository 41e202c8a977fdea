"""Each model's optimizer, schedule and clipping. A task that names no `models` has one of these."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from onward.data.plan import Position
from onward.errors import OnwardError, suggestion
from onward.trainer.callbacks.best import TRAIN_LOSS, BestTracker
from onward.trainer.config.settings import ModelSettings, Settings
from onward.trainer.optim.optimizers import BY_NAME, build_optimizer, trial_state
from onward.trainer.optim.schedules import Schedule, Span, Stretch, watch_for_plateau

_PLATEAUS = "plateaus"


class OptimizerGroup:
    """Holds one optimizer with its parameters, its schedule and its clipping."""

    def __init__(
        self, name: str, settings: Settings | ModelSettings, parameters: list[Any], named: Mapping[str, Any]
    ) -> None:
        self.name = name
        self.parameters = parameters
        self.optimizer = build_optimizer(settings.optimizer, parameters, named)
        self.is_built_in = settings.optimizer.name in BY_NAME
        """Known to draw no random numbers."""
        if settings.optimizer.options and self.is_built_in:  # to refuse a bad one now
            trial_state(self.optimizer, self.optimizer.param_groups[0], parameters[0])
        self.clip = settings.optimizer.clip
        self._settings = settings

    @property
    def tracked_as(self) -> str:
        return f"optimizer_{self.name}" if self.name else "optimizer"

    def column(self, what: str) -> str:
        return f"{self.name}/{what}" if self.name else what

    def plan(self, total: int, measure: Callable[[Stretch], Span]) -> None:
        self._schedule = Schedule(self._settings.schedule, total, measure)

    def lr(
        self, position: Position, state: Mapping[Any, Any], lr: float | None, top_level_lr: float
    ) -> float:
        """`lr` is the phase's. A model with an lr of its own keeps its ratio to the top level's."""
        own = self._settings.optimizer.lr
        peak = (
            own if lr is None else lr if own == top_level_lr or not top_level_lr else own * lr / top_level_lr
        )
        return peak * self._schedule.factor(position.step, self.drops(state), position.examples)

    def drops(self, state: Mapping[Any, Any]) -> int:
        """How often a plateau has lowered the lr."""
        return int(state.get(_PLATEAUS, {}).get(self.name, {}).get("drops", 0))

    @property
    def watches_for_plateaus(self) -> bool:
        return self._settings.schedule.name == "plateau"

    def clear_gradients(self) -> None:
        if type(self.optimizer).zero_grad is not Optimizer.zero_grad:
            return self.optimizer.zero_grad()
        for parameter in self.parameters:  # what that does, without its bookkeeping
            parameter.grad = None

    def drop_state_that_lacks_something(self) -> bool:
        """As after amsgrad has been turned on."""
        state = self.optimizer.state
        for group in self.optimizer.param_groups:
            for parameter in [parameter for parameter in group["params"] if state.get(parameter)][:1]:
                if trial_state(self.optimizer, group, parameter).keys() - state[parameter].keys():
                    state.clear()
                    return True
        return False

    def watched_metric(self, best_tracker: BestTracker) -> str | None:
        schedule, own = self._settings.schedule, getattr(self._settings, "best", None)
        return schedule.metric or own or best_tracker.first.metric if self.watches_for_plateaus else None

    def step_plateau(
        self, state: dict[Any, Any], scores: Mapping[str, Any], best_tracker: BestTracker
    ) -> bool:
        """Whether a validation's scores make the lr drop."""
        if (metric := self.watched_metric(best_tracker)) is None:
            return False
        monitor, own = best_tracker.monitor(metric), state.setdefault(_PLATEAUS, {}).setdefault(self.name, {})
        if own.get("by") != str(monitor):
            own.pop("best", None)
            own["by"] = str(monitor)
        if metric not in scores and metric == TRAIN_LOSS:  # before the first step
            return False
        return watch_for_plateau(own, monitor.score(scores), monitor.mode, self._settings.schedule.patience)


def forget_plateau_records(state: dict[Any, Any]) -> None:
    for own in state.get(_PLATEAUS, {}).values():
        own.pop("best", None)


def carried_plateaus(source: Mapping[Any, Any], groups: list[OptimizerGroup]) -> dict[Any, Any]:
    """From another run's state. A model that had no schedule of its own there followed the top level's."""
    there = source.get(_PLATEAUS, {})
    found = {
        group.name: dict(own)
        for group in groups
        if group.watches_for_plateaus and (own := there.get(group.name, there.get("")))
    }
    return {_PLATEAUS: found} if found else {}


def optimizer_groups_of(model: nn.Module, settings: Settings) -> list[OptimizerGroup]:
    named, parts = dict(model.named_parameters(remove_duplicate=False)), dict(model.named_children())
    left, groups = dict.fromkeys(model.parameters()), []
    for name, own in settings.models.items():
        if name not in parts:
            raise OnwardError(
                f"models has {name}, which is no part of the task's model. {suggestion(name, parts)}"
            )
        # A weight that two models share is trained by the first.
        if not (parameters := [parameter for parameter in parts[name].parameters() if parameter in left]):
            raise OnwardError(f"models has {name}, which has no parameters of its own. Leave it out.")
        groups.append(OptimizerGroup(name, own, parameters, named))
        for parameter in parameters:
            del left[parameter]
    return [OptimizerGroup("", settings, list(left), named), *groups] if left else groups
