"""The learning rate as a function of the step, so there is no scheduler state to lose."""

import math

from onward.training.settings import ScheduleSettings


def rate_factor(schedule: ScheduleSettings, step: int, total: int) -> float:
    """The share of the full rate for the step after `step` finished ones."""
    warmup = round(schedule.warmup * total if schedule.warmup < 1 else schedule.warmup)
    if step < warmup:
        return (step + 1) / (warmup + 1)  # not from 0, which would waste the first batch
    progress = min(1.0, (step - warmup) / max(1, total - warmup))
    match schedule.name:
        case "constant":
            return 1.0
        case "linear":
            return 1.0 - progress
        case "cosine":
            return (1.0 + math.cos(math.pi * progress)) / 2
