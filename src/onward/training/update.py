"""One step's work: losses and gradients over the slices, then clipping and the optimizer."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from onward.errors import OnwardError
from onward.parallel.buffers import Buffers
from onward.parallel.group import Group
from onward.parallel.slices import Step
from onward.record.window import IfFinite
from onward.run import Run
from onward.training.nonfinite import LateWatch, not_finite
from onward.training.objective import Objective, with_total
from onward.training.settings import Settings


def syncs_are_costly(device: torch.device) -> bool:
    return device.type == "cuda"


class Update:
    def __init__(self, group: Group, objective: Objective, settings: Settings) -> None:
        self._group = group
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
        if self.scaler:  # it sets itself up on first use, which a process with no slice never gets to
            self.scaler.scale(torch.zeros((), device=objective.device))
        can_look_late = can_fuse and not (self._skips or objective.is_sharded)
        self._watch = None
        if can_look_late and syncs_are_costly(objective.device):
            self._watch = LateWatch(group, objective.device, allows_overflow=bool(self.scaler))

    def apply(self, run: Run, step: Step, rate: float) -> None:
        # A forward pass that is not finite also poisons batch norm's statistics.
        buffers = Buffers([self._objective.model]) if self._skips else None
        own_losses = self._backward(run, step)
        gradients = self._dense_gradients()
        scaler = self.scaler if gradients else None  # it raises on a step with nothing to learn from
        if scaler:
            scaler.unscale_(self.optimizer)
        norm: Any = torch.nn.utils.get_total_norm(gradients, foreach=True)
        norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        examples = [example for part in step._examples for example in part]

        if self._watch:
            self._watch.note(run.step, examples, own_losses, norm)
            run.log(grad_norm=IfFinite(norm))
            vars(self.optimizer)["found_inf"] = self._watch.halt
            self._step(rate, norm if self._clip else None)
        else:
            loss = sum(step._notes[index][0] for index in sorted(step._notes))
            if not math.isfinite(loss) or not (math.isfinite(norm) or scaler):
                if buffers is None:
                    raise not_finite("gradient" if math.isfinite(loss) else "loss", run.step, examples)
                buffers.put_back()
                run.state["skipped_steps"] = run.state.get("skipped_steps", 0) + 1
                run.log("skipped", loss=loss, examples=examples)
            elif math.isfinite(norm):
                run.log(grad_norm=norm)
                self._step(rate, norm if self._clip and norm > self._clip else None)
        if scaler:
            scaler.update()  # after an overflow, which skips the step, it halves the scale
        self.optimizer.zero_grad()

    def require_finite_so_far(self) -> None:
        if self._watch:
            self._watch.check()

    def _step(self, rate: float, norm_to_clip: Tensor | None) -> None:
        if self._clip and norm_to_clip is not None:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, self._clip, norm_to_clip, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()

    def _dense_gradients(self) -> list[Tensor]:
        for parameter in self._parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:  # which AdamW does not take
                parameter.grad = parameter.grad.to_dense()
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]

    def _backward(self, run: Run, step: Step) -> list[Tensor]:
        """Each slice adds its share of the whole step's mean, so the slices need no weighing after."""
        objective = self._objective
        counts: Counter[str] = Counter()
        for own in step._of_all_slices(objective.counts) if objective.has_counts else ():
            counts.update(own)
        examples, losses = sum(map(len, step._examples)), []
        for batch in step._pass("sharded" if objective.is_sharded else "shares"):
            (_, index), weight = step._place()
            share, loss = weight / examples, objective.compute(batch)
            if isinstance(loss, Tensor):
                terms, extras, named = {"loss": loss if share == 1 else loss * share}, {}, []
            else:
                terms = {name: term / max(1, counts.get(name, examples)) for name, term in loss.terms.items()}
                extras, named = dict(loss.log), list(terms)
            values: dict[str, Any] = with_total(terms)
            if (total := values["loss"]).requires_grad:
                if objective.is_sharded:  # FSDP takes the mean over the processes
                    total = total * (self._group.size if weight else 0)
                with step._sending():
                    (self.scaler.scale(total) if self.scaler else total).backward()
            if not weight:
                continue
            losses.append(values["loss"].detach())
            # The log weighs each slice by its share again.
            if self._watch:
                step._notes[index] = (0.0, named)
                run.log(
                    "train", **(extras | {name: t.detach().double() / share for name, t in values.items()})
                )
            else:
                step._notes[index] = (value := values["loss"].item(), named)
                if math.isfinite(value):
                    run.log("train", **(extras | {name: t.item() / share for name, t in values.items()}))
        if unused := {*(+counts)}.difference(*(named for _, named in step._notes.values())):
            task = type(objective.task).__name__
            raise OnwardError(
                f"{task}.counts() counts {min(unused)!r}, but {task}.loss() gives no term of that name. "
                f"Return onward.Loss({{{min(unused)!r}: the sum over those items}}), or drop the count."
            )
        return losses
