"""One step's work: losses and gradients over the slices, then clipping and the optimizer."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from onward.distributed.group import Group
from onward.distributed.sharded.shards import local_part
from onward.distributed.slices import Step
from onward.errors import OnwardError
from onward.metrics.window import IfFinite
from onward.run.callback import LoopCallback
from onward.run.context import RunContext
from onward.run.rescue import reading_moves_state, rescue
from onward.run.run import Run, TaskRun
from onward.trainer.config.settings import Settings
from onward.trainer.objective import Objective, with_total
from onward.trainer.optim.checks import Checks
from onward.trainer.optim.groups import OptimizerGroup
from onward.trainer.optim.nonfinite import LateWatch, not_finite
from onward.trainer.optim.skips import Skips
from onward.trainer.optim.undoing import Undoing


def syncs_are_costly(device: torch.device) -> bool:
    return device.type == "cuda"


class Outcome(NamedTuple):
    """What a step has done."""

    examples: list[int]
    counted: int
    """The task's largest count, such as its tokens."""
    has_moved: bool


class _Gradients(NamedTuple):
    """What a step's passes have found. The gradients themselves are in `.grad`."""

    own_losses: dict[int, Tensor]
    counts: Counter[str]
    norms: dict[OptimizerGroup, Tensor]
    loss: float
    norm: Tensor


class Update(LoopCallback):
    """Computes a step and applies it. At the boundary after it, clears the gradients."""

    def __init__(
        self,
        ranks: Group,
        objective: Objective,
        groups: list[OptimizerGroup],
        settings: Settings,
    ) -> None:
        self._ranks = ranks
        self._objective = objective
        self._groups = groups
        self._with_gradients: list[OptimizerGroup] = []
        self._skips = Skips(settings.skip_steps)
        self.outcome = Outcome([], 0, has_moved=False)
        """That of the latest step."""
        self.losses: list[float] = []
        """Those of the steps that have moved the weights, as they become known. Its reader empties it."""
        self._skips_nonfinite = settings.nonfinite == "skip"
        self._undoing = Undoing(objective, self._skips_nonfinite)
        self._checks = Checks(objective, self._undoing)
        self.scaler = torch.GradScaler(objective.device.type) if settings.precision == "fp16" else None
        if self.scaler:  # it sets itself up on first use, which a process with no slice never gets to
            self.scaler.scale(torch.zeros((), device=objective.device))
        self._may_draw = not all(group.is_built_in for group in groups)
        are_fused = all(group.optimizer.defaults.get("fused") for group in groups)
        # After an overflow, only a fused optimizer can stand still without the host, and no average can.
        must_see_overflows = self.scaler and (settings.ema or not are_fused)
        must_look_at_once = self._skips_nonfinite or must_see_overflows
        self._watch = None
        if syncs_are_costly(objective.device) and not must_look_at_once:
            self._watch = LateWatch(ranks, objective.device, bool(self.scaler), self.losses)

    def apply(self, run: TaskRun, step: Step, lrs: Mapping[OptimizerGroup, float]) -> None:
        examples = step.all_examples()
        if run.step + 1 in self._skips:
            run.log("skipped", examples=examples)
            self.outcome = Outcome(examples, 0, has_moved=False)
            return
        context = run.context
        try:
            own_losses, counts, norms, loss, norm = self._checked_gradients(run, step)
            if self._may_draw or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
                step.seed_after()
            context.callbacks.call("on_gradients", context, step)
            has_moved = bool(self._watch) or (math.isfinite(loss) and math.isfinite(norm))
            is_bad = not has_moved and not (self.scaler and math.isfinite(loss))  # an overflow is routine
            if is_bad and not self._skips_nonfinite:
                raise not_finite("gradient" if math.isfinite(loss) else "loss", run.step, examples)
        except Exception:
            if (
                self._ranks.is_rank_zero
                and self._undoing.is_possible(context)
                and not reading_moves_state(context)
            ):
                self._undoing.undo(context)
                rescue(context)
            raise

        if self._watch:
            self._watch.note(run.step, examples, own_losses, norm)
        elif has_moved:
            self.losses.append(loss)
        if has_moved:
            for group, own_norm in norms.items():
                run.log(
                    "train",
                    **{group.column("grad_norm"): IfFinite(own_norm) if self._watch else own_norm},
                )
                self._step(group, lrs[group], own_norm)
        elif is_bad:
            self._undoing.put_back_buffers()  # the forward pass has poisoned batch norm's statistics
            run.state["skipped_steps"] = run.state.get("skipped_steps", 0) + 1
            run.log("skipped", loss=loss, examples=examples)
        if self.scaler and norms:  # it raises on a step with nothing to learn from
            self.scaler.update()
        self._with_gradients = list(norms)
        self.outcome = Outcome(examples, max(counts.values(), default=0), has_moved)

    def _checked_gradients(self, run: TaskRun, step: Step) -> _Gradients:
        is_spot_check = self._checks.is_spot_check(run.context)
        self._undoing.begin(step, studies=is_spot_check)
        if is_spot_check:
            step.again(step.batches)
        found = self._gradients(run, step)
        self._undoing.after_passes(step)
        # Where the numbers are looked at late, they are not known before the update.
        suspicion = (
            None if self._watch else self._checks.suspicion(found.loss, float(found.norm), bool(self.scaler))
        )
        if not (suspicion or is_spot_check):
            return found

        def compute_again() -> None:
            nonlocal found
            if self.scaler and found.norms:  # so that it unscales once more
                self.scaler.update(self.scaler.get_scale())
            found = self._gradients(run, step)

        backward = partial(self._backward_slice, step, found.counts)
        self._checks.check(run.context, step, suspicion, compute_again, backward)
        return found

    def _gradients(self, run: TaskRun, step: Step) -> _Gradients:
        own_losses, counts = self._backward(run, step)
        norms = {group: norm for group in self._groups if (norm := self._norm(group)) is not None}
        loss = sum(step.notes[index][0] for index in sorted(step.notes))
        return _Gradients(
            own_losses, counts, norms, loss, reduce(add, norms.values()) if norms else torch.zeros(())
        )

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        while self._with_gradients:  # only now, so that `on_step_end` has seen them
            self._with_gradients.pop().clear_gradients()

    def on_step_end(self, run: Run) -> None:
        """Look before a row is written, or the log would hold steps after the one that failed."""
        assert isinstance(run, TaskRun)
        at = run.context.state.position
        if self._watch and run.context.spec.log_every.is_due(at.step, at.epoch, at.batch_index):
            self._watch.check()

    def on_save(self, context: RunContext) -> None:
        self.require_finite_so_far()

    def require_finite_so_far(self) -> None:
        if self._watch:
            self._watch.check()

    def _norm(self, group: OptimizerGroup) -> Tensor | None:
        """Of the true gradient: dense, which all optimizers take, and unscaled. None if there is none."""
        gradients = []
        for parameter in group.parameters:
            if parameter.grad is not None:
                if parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
                gradients.append(parameter.grad)
        if not gradients:
            return None
        if self.scaler:
            self.scaler.unscale_(group.optimizer)
        if len({(g.dtype, g.device) for g in gradients}) > 1:
            return local_part(torch.nn.utils.get_total_norm(gradients, foreach=True))
        # The same, without the sorting by type.
        norms = [local_part(each) for each in torch._foreach_norm(gradients)]
        norm: Tensor = torch.linalg.vector_norm(torch.stack(norms))
        return norm

    def _step(self, group: OptimizerGroup, lr: float, norm: Tensor) -> None:
        if group.clip and (self._watch or norm > group.clip):
            # Just below the limit, torch would scale a little, and a replay would not.
            above = norm.where(norm > group.clip, 0) if self._watch else norm
            torch.nn.utils.clip_grads_with_norm_(group.parameters, group.clip, above)
        for each in group.optimizer.param_groups:
            each["lr"] = lr * each["lr_scale"]
        if self._watch:
            self._watch.guard(group.optimizer)
        group.optimizer.step()

    def _backward(self, run: TaskRun, step: Step) -> tuple[dict[int, Tensor], Counter[str]]:
        """Each slice adds its share of the whole step's mean, so the slices need no weighing after."""
        objective = self._objective
        counts: Counter[str] = Counter()
        if objective.has_counts:
            step.seed_before()
            for own in step.of_all_slices(objective.counts):
                counts.update(own)
        examples, losses = step.size, {}
        for batch in step.each_slice("shares"):
            (_, index), weight = step.place()
            share = weight / examples
            values, extras, named = self._backward_slice(step, counts, batch, weight)
            if not weight:
                continue
            losses[index] = values["loss"].detach()
            # The log weighs each slice by its share again.
            if self._watch:
                step.notes[index] = (0.0, named)
                run.log(
                    "train", **(extras | {name: t.detach().double() / share for name, t in values.items()})
                )
            else:
                step.notes[index] = (value := values["loss"].item(), named)
                if math.isfinite(value):
                    run.log("train", **(extras | {name: t.item() / share for name, t in values.items()}))
        if counts and (unused := {*(+counts)}.difference(*(named for _, named in step.notes.values()))):
            task = type(objective.task).__name__
            raise OnwardError(
                f"{task}.counts() counts {min(unused)!r}, but {task}.loss() gives no term of that name. "
                f"Return onward.Loss({{{min(unused)!r}: the sum over those items}}), or drop the count."
            )
        return losses, counts

    def _backward_slice(
        self, step: Step, counts: Counter[str], batch: Any, weight: float
    ) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
        """Give the slice's share of each term, what else it logs, and the names of its terms."""
        objective, examples = self._objective, step.size
        share, loss = weight / examples, objective.compute(batch)
        if isinstance(loss, Tensor):
            terms, extras, named = {"loss": loss if share == 1 else loss * share}, {}, []
        else:
            terms = {name: term / max(1, counts.get(name, examples)) for name, term in loss.terms.items()}
            extras, named = dict(loss.log), list(terms)
        values: dict[str, Any] = with_total(terms)
        if (total := values["loss"]).requires_grad:
            with step.sending():
                (self.scaler.scale(total) if self.scaler else total).backward()
        return values, extras, named
