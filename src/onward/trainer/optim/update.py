"""One step's work: losses and gradients over the slices, then clipping and the optimizer."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from onward.distributed.buffers import Buffers
from onward.distributed.group import Group
from onward.distributed.slices import Step
from onward.errors import OnwardError
from onward.metrics.window import IfFinite
from onward.run.run import Run
from onward.trainer.config.settings import Settings
from onward.trainer.objective import Objective, with_total
from onward.trainer.optim.groups import OptimizerGroup
from onward.trainer.optim.nonfinite import LateWatch, not_finite
from onward.trainer.optim.skips import Skips


def syncs_are_costly(device: torch.device) -> bool:
    return device.type == "cuda"


class Outcome(NamedTuple):
    examples: list[int]
    counted: int
    """The task's largest count, such as its tokens."""
    loss: float
    """Not known where the numbers are looked at late."""
    has_moved: bool


class Update:
    def __init__(
        self,
        group: Group,
        objective: Objective,
        optimizer_groups: list[OptimizerGroup],
        settings: Settings,
        needs_loss: bool,
    ) -> None:
        self._group = group
        self._objective = objective
        self._optimizer_groups = optimizer_groups
        self._skips = Skips(settings.skip_steps)
        self.watch_gradients: Callable[[], None] = lambda: None
        """Called once they are whole, before clipping."""
        self._skips_nonfinite = settings.nonfinite == "skip"
        self.scaler = torch.GradScaler(objective.device.type) if settings.precision == "fp16" else None
        if self.scaler:  # it sets itself up on first use, which a process with no slice never gets to
            self.scaler.scale(torch.zeros((), device=objective.device))
        self._may_draw = not all(optimizer_group.is_built_in for optimizer_group in optimizer_groups)
        are_fused = all(
            optimizer_group.optimizer.defaults.get("fused") for optimizer_group in optimizer_groups
        )
        must_look_at_once = self._skips_nonfinite or needs_loss or objective.is_sharded or not are_fused
        self._watch = None
        if syncs_are_costly(objective.device) and not must_look_at_once:
            self._watch = LateWatch(group, objective.device, allows_overflow=bool(self.scaler))

    def apply(self, run: Run, step: Step, rates: Mapping[OptimizerGroup, float]) -> Outcome:
        examples = step._all_examples()
        if run.step + 1 in self._skips:
            run.log("skipped", examples=examples)
            return Outcome(examples, 0, math.nan, has_moved=False)
        # A forward pass that is not finite also poisons batch norm's statistics.
        buffers = Buffers([self._objective.model]) if self._skips_nonfinite else None
        own_losses, counts = self._backward(run, step)
        if self._may_draw or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
            step._seed_after()
        run._boundary.saver.await_copy()
        norms = {
            optimizer_group: norm
            for optimizer_group in self._optimizer_groups
            if (norm := self._norm(optimizer_group)) is not None
        }
        self.watch_gradients()
        loss = sum(step._notes[index][0] for index in sorted(step._notes))
        norm = reduce(add, norms.values()) if norms else torch.zeros(())

        if self._watch:
            self._watch.note(run.step, examples, own_losses, norm)
        has_moved = bool(self._watch) or (math.isfinite(loss) and math.isfinite(norm))
        if has_moved:
            for optimizer_group, own_norm in norms.items():
                run.log(
                    "train",
                    **{optimizer_group.column("grad_norm"): IfFinite(own_norm) if self._watch else own_norm},
                )
                self._step(optimizer_group, rates[optimizer_group], own_norm)
        elif not (self.scaler and math.isfinite(loss)):  # an overflow is routine
            if buffers is None:
                raise not_finite("gradient" if math.isfinite(loss) else "loss", run.step, examples)
            buffers.put_back()
            run.state["skipped_steps"] = run.state.get("skipped_steps", 0) + 1
            run.log("skipped", loss=loss, examples=examples)
        if self.scaler and norms:  # it raises on a step with nothing to learn from
            self.scaler.update()
        for optimizer_group in norms:
            optimizer_group.clear_gradients()
        return Outcome(examples, max(counts.values(), default=0), loss, has_moved)

    def require_finite_so_far(self) -> None:
        if self._watch:
            self._watch.check()

    def _norm(self, optimizer_group: OptimizerGroup) -> Tensor | None:
        """Of the true gradient: dense, which all optimizers take, and unscaled. None if there is none."""
        gradients = []
        for parameter in optimizer_group.parameters:
            if parameter.grad is not None:
                if parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
                gradients.append(parameter.grad)
        if not gradients:
            return None
        if self.scaler:
            self.scaler.unscale_(optimizer_group.optimizer)
        norm: Any
        if self._objective.is_sharded or len({(g.dtype, g.device) for g in gradients}) > 1:
            norm = torch.nn.utils.get_total_norm(gradients)
        else:  # the same, without the sorting by type
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm  # type: ignore[no-any-return]

    def _step(self, optimizer_group: OptimizerGroup, rate: float, norm: Tensor) -> None:
        if optimizer_group.clip and (self._watch or norm > optimizer_group.clip):
            torch.nn.utils.clip_grads_with_norm_(optimizer_group.parameters, optimizer_group.clip, norm)
        for group in optimizer_group.optimizer.param_groups:
            group["lr"] = rate * group["lr_scale"]
        if self._watch:
            vars(optimizer_group.optimizer)["found_inf"] = self._watch.halt
        optimizer_group.optimizer.step()

    def _backward(self, run: Run, step: Step) -> tuple[list[Tensor], Counter[str]]:
        """Each slice adds its share of the whole step's mean, so the slices need no weighing after."""
        objective = self._objective
        counts: Counter[str] = Counter()
        if objective.has_counts:
            step._seed_before()
            for own in step._of_all_slices(objective.counts):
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
        if counts and (unused := {*(+counts)}.difference(*(named for _, named in step._notes.values()))):
            task = type(objective.task).__name__
            raise OnwardError(
                f"{task}.counts() counts {min(unused)!r}, but {task}.loss() gives no term of that name. "
                f"Return onward.Loss({{{min(unused)!r}: the sum over those items}}), or drop the count."
            )
        return losses, counts
