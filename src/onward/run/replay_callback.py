"""The agent of `onward replay` inside the user's script: it looks into one step, and then ends the script."""

import os
import signal
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from onward.data.descriptions import own_description
from onward.distributed.group import PeerLost
from onward.distributed.slices import Sliced
from onward.errors import OnwardError
from onward.metrics.gradient_norms import norms_by_layer
from onward.metrics.jsonl import to_line
from onward.metrics.metrics_log import loggable
from onward.metrics.window import fetched
from onward.run.boundary import sync
from onward.run.callback import LoopCallback
from onward.run.context import RunContext
from onward.run.drill_callback import DrillCallback
from onward.run.replay_plan import OPENED, SEEN, ReplayPlan


def agents(directory: Path, run: str) -> list[LoopCallback]:
    """Give a `Run` that is led to a scratch folder the callbacks of the command that has led it there."""
    if (plan := ReplayPlan.read(directory)) is None:
        return [DrillCallback(directory, run)]
    with open(directory / OPENED, "ab") as file:
        file.write(to_line({"run": run}))
    return [ScriptReplayCallback(directory, plan)] if plan.run == run else []


class ScriptReplayCallback(LoopCallback):
    """Notes a step's examples, values and gradients, and halts once the log has the step's row."""

    def __init__(self, directory: Path, plan: ReplayPlan) -> None:
        self._directory = directory
        self._plan = plan
        self._step: int | None = None
        """The step whose batch has been handed out. None between steps, and around the user's own loader."""
        self._own_steps = Counter[Optimizer]()  # of this epoch, around the user's own loader
        self._examples: list[dict[str, Any]] = []
        self._values: list[dict[str, Any]] = []
        self._norms: dict[str, float] = {}

    def on_open(self, context: RunContext) -> None:
        self._context = context
        if (count := self._plan.processes) and count != context.group.size:
            cure = f"-- torchrun --nproc-per-node {count} ..." if count > 1 else "one without torchrun"
            raise OnwardError(
                f"The result of step {self._plan.step} depends on the number of processes, which was "
                f"{count}. Give the command that trained it: {cure}"
            )
        context.held.callback(register_optimizer_step_pre_hook(self._before_optimizer).remove)

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        self._own_steps.clear()
        if context.state.position.step >= self._plan.step:
            self._halt_if_logged()

    def on_batch(self, context: RunContext, data: Sliced) -> None:
        self._step, dataset = context.state.position.step + 1, context.tracked.found.changes.data
        if self._step == self._plan.step and dataset is not None:
            named = None if context.tracked.found.changes.is_stream else dataset
            self._examples = [
                {"slice": index, **_example(named, key)}
                for index, keys in enumerate(data.examples)
                if index in data.batches
                for key in keys
            ]

    def on_values(self, split: str, place: tuple[int, int], values: Mapping[str, Any]) -> None:
        if self._step == self._plan.step:
            plain = {name: fetched(loggable(name, value)) for name, value in values.items()}
            self._values.append(
                {"split": split, "slice": None if place[1] < 0 else place[1], "values": plain}
            )

    def after_step(self, context: RunContext) -> None:
        self._step, at = None, context.state.position
        ends_row = at.step in self._plan.ends or context.spec.log_every.is_due(
            at.step, at.epoch, at.batch_index
        )
        if at.step >= self._plan.step or at.step in self._plan.ends:
            # Now, since the code at an epoch's end, which may write files, comes before the next boundary.
            context.metrics.end_step(at.step, ends_row)
            sync(context, "the replay")
        if at.step >= self._plan.step:
            self._halt_if_logged()

    def after_loop(self, context: RunContext) -> None:
        if context.state.position.step < self._plan.step:
            return
        if not context.state.was_interrupted:  # left by `break`
            self._halt()
        elif context.group.size == 1:  # the script goes on to its traceback
            self._report(has_raised=True)

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        state, names = self._context.state, self._context.tracked.named_parameters()
        members = {each for group in optimizer.param_groups for each in group["params"]}
        named, step = [(name, each) for each, name in names.items() if each in members], self._step
        if named and step is None and state.epoch_begun and state.is_healthy and not state.position.examples:
            self._own_steps[optimizer] += 1
            if (step := state.position.step + self._own_steps[optimizer]) > self._plan.step:
                self._halt()
        if step != self._plan.step:
            return None

        def note() -> None:
            scale = getattr(optimizer, "grad_scale", None)  # which a fused optimizer divides by itself
            norms = norms_by_layer(named).items()
            self._norms |= {layer: norm if scale is None else norm / float(scale) for layer, norm in norms}

        if not callable(closure := args[1] if len(args) == 2 else kwargs.get("closure")):
            return note()

        def noting() -> Any:
            loss = closure()
            note()
            return loss

        return ((args[0], noting), kwargs) if len(args) == 2 else (args, kwargs | {"closure": noting})

    def _halt_if_logged(self) -> None:
        context = self._context
        if not (self._plan.has_row and context.group.broadcast(bool(context.metrics.open_window()), 0)):
            self._halt()

    def _halt(self) -> None:
        """End the whole command by a kill, which no `except`, `finally` or shell line can go on from."""
        self._report(has_raised=False)
        with suppress(PeerLost):
            self._context.group.share("the exit", None)
        os.killpg(0, signal.SIGKILL)

    def _report(self, has_raised: bool) -> None:
        context = self._context
        everyone = context.group.share("the replay", (self._examples, self._values))
        if context.group.is_rank_zero:
            context.log.flush()
            seen = {
                "examples": [each for examples, _ in everyone for each in examples],
                "logged": [each for _, values in everyone for each in values],
                "gradient_norms": self._norms,
                "inexact": context.log.inexact,
                "identity": context.checkpointer.restorer.identity,
                "raised_at": context.state.position.step if has_raised else None,
            }
            (self._directory / SEEN).write_bytes(to_line(seen))


def _example(dataset: Any, key: Any) -> dict[str, Any]:
    """A `DataLoader`'s keys need not be numbers, and a `describe` of the user's may be for something else."""
    found: dict[str, Any] = {"number": repr(key), "description": ""}
    with suppress(Exception):
        found["number"] = key.__index__()
    with suppress(Exception):
        found["description"] = own_description(dataset, key) or ""
    return found
