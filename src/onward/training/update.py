"""One step's work: losses and gradients over the slices, then clipping and the optimizer."""

import math
from typing import Any

import torch
from torch import Tensor

from onward.errors import OnwardError, RunFailure
from onward.parallel.buffers import Buffers
from onward.parallel.slices import Step
from onward.run import Run
from onward.training.objective import Objective, with_total
from onward.training.settings import Settings

_SHOWN_EXAMPLES = 64


class Update:
    def __init__(self, objective: Objective, settings: Settings) -> None:
        self._objective = objective
        self._parameters = list(objective.model.parameters())
        self._clip = settings.optimizer.clip
        self._skips = settings.nonfinite == "skip"
        if not any(parameter.requires_grad for parameter in self._parameters):
            raise OnwardError(
                f"{type(objective.task).__name__}.model() has no parameter that can be trained."
            )
        can_fuse = all(parameter.is_floating_point() for parameter in self._parameters)
        options = settings.optimizer.model_dump(exclude={"name", "clip"})
        self.optimizer = torch.optim.AdamW(self._parameters, **options, fused=can_fuse or None)
        self.scaler = torch.GradScaler(objective.device.type) if settings.precision == "fp16" else None

    def apply(self, run: Run, step: Step, rate: float) -> None:
        # A forward pass that is not finite also poisons batch norm's statistics.
        buffers = Buffers([self._objective.model]) if self._skips else None
        loss = self._backward(run, step)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        scaler = self.scaler if gradients else None  # it raises on a step with nothing to learn from
        if scaler:
            scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        is_finite = math.isfinite(norm)
        if not math.isfinite(loss) or not (is_finite or scaler):
            if buffers is None:
                raise _not_finite("gradient" if math.isfinite(loss) else "loss", run.step, step)
            buffers.put_back()
            run.state["skipped_steps"] = run.state.get("skipped_steps", 0) + 1
            run.log("skipped", loss=loss, examples=[example for part in step._examples for example in part])
        elif is_finite:
            run.log(grad_norm=norm)
            if self._clip and norm > self._clip:
                torch.nn.utils.clip_grads_with_norm_(self._parameters, self._clip, norm, foreach=True)
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            self.optimizer.step()
        if scaler:
            scaler.update()  # after an overflow, which skips the step, it halves the scale
        self.optimizer.zero_grad()

    def _backward(self, run: Run, step: Step) -> float:
        """Each slice adds its share of the whole step's mean, so the slices need no weighing after."""
        counts = self._objective.counts(step._batches.values())
        examples = sum(map(len, step._examples))
        total, unused = 0.0, {name for name, count in counts.items() if count}
        for batch in step._pass(weigh=False):
            share = step._place()[1] / examples
            loss = self._objective.compute(batch)
            if isinstance(loss, Tensor):
                terms, extras = {"loss": loss if share == 1 else loss * share}, {}
            else:
                terms = {name: term / max(1, counts.get(name, examples)) for name, term in loss.terms.items()}
                extras = dict(loss.log)
                unused -= terms.keys()
            values: dict[str, Any] = with_total(terms)
            if values["loss"].requires_grad:
                (self.scaler.scale(values["loss"]) if self.scaler else values["loss"]).backward()
            total += (value := values["loss"].item())
            if math.isfinite(value):
                # The log weighs each slice by its share again.
                run.log("train", **(extras | {name: term.item() / share for name, term in values.items()}))
        if unused:
            task = type(self._objective.task).__name__
            raise OnwardError(
                f"{task}.counts() counts {min(unused)!r}, but {task}.loss() gives no term of that name. "
                f"Return onward.Loss({{{min(unused)!r}: the sum over those items}}), or drop the count."
            )
        return total


def _not_finite(what: str, finished: int, step: Step) -> RunFailure:
    examples = [str(example) for part in step._examples for example in part]
    listed = ", ".join(examples[:_SHOWN_EXAMPLES])
    if len(examples) > _SHOWN_EXAMPLES:
        listed += f" and {len(examples) - _SHOWN_EXAMPLES} more"
    return RunFailure(
        f"The {what} of step {finished + 1} is not finite. It has not reached the weights or a checkpoint.\n"
        f"The step's examples, counted from 0: {listed}.\n"
        "Mend the data, lower optimizer.lr, or add nonfinite=skip to pass over such steps."
    )
