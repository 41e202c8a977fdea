"""Makes the trainer halt at a step, and looks into one step on the way."""

import copy
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch.nn.parameter import is_lazy
from torch.utils.data import default_collate

from onward import seeds
from onward.checkpoint.identity import VALIDATION_CONTENTS, changes_between, table
from onward.data.streams import is_stream
from onward.distributed.slices import Sliced, Step
from onward.errors import OnwardError
from onward.metrics.gradient_norms import norms_by_layer
from onward.run import boundary
from onward.run.callback import LoopCallback
from onward.run.context import RunContext
from onward.tools.replay.examples import describe, loss_alone, weights_put_back
from onward.tools.replay.findings import Example, Findings
from onward.trainer.callbacks.validation import EarlyStoppingCallback
from onward.trainer.trainer import Trainer


class _Halt(BaseException):
    """Not an Exception, which the run would take for a failure."""


class ReplayCallback(LoopCallback):
    """Fills `findings` with the examples and the gradients of their step, and halts at `until`."""

    def __init__(self, trainer: Trainer, findings: Findings, original: str, until: int, saves: bool) -> None:
        self._trainer = trainer
        self._parts = trainer.parts
        self._findings = findings
        self._original = original
        self._until, self._saves = until, saves
        self._identity: dict[str, Any] = {}
        self._rows: list[Any] = []
        self._is_scored = False
        self._usual_collate = trainer.collate or default_collate
        # The original had the patience to get here.
        self._others = [each for each in trainer.callbacks if not isinstance(each, EarlyStoppingCallback)]

    def train(self, identity: Mapping[str, Any]) -> None:
        """`identity` is what the original had for these steps."""
        self._identity = dict(identity)
        # Scores reach the weights only through a plateau schedule.
        if not any(group.watches_for_plateaus for group in self._parts.optimizer_groups):
            self._identity.pop("validation data", None)
            self._identity.pop(VALIDATION_CONTENTS, None)
        self._trainer.collate, self._trainer.callbacks = self._collate_and_keep, [self, *self._others]
        with suppress(_Halt):
            self._trainer.train(accept_changes=True, began=time.monotonic())

    def before_loop(self, context: RunContext) -> None:
        if unexpected := changes_between(self._identity, context.checkpointer.restorer.identity):
            raise OnwardError(
                f"{self._original} cannot be replayed: what decided step {self._findings.step} has changed."
                f"\n\n{table(unexpected)}\n\n"
                "Put the old values or files back. If the data has only moved, name it: task.train=FILE."
            )
        context.state.ended_for_good = False
        context.log.run_file.length["steps"] = self._until

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        self._findings.inexact = context.log.inexact
        if context.state.position.step < self._until and not is_last:
            return
        if self._saves:
            for callback in self._others:
                callback.on_boundary(context, is_last=False)
            boundary.save(context)
        raise _Halt

    def on_batch(self, context: RunContext, data: Sliced) -> None:
        if context.state.position.step + 1 == self._findings.step:
            model = self._parts.model
            self._parts.phases.enter()
            # Scoring would build lazy layers with other noise than the step's, so it waits for the step.
            self._is_scored = not any(map(is_lazy, (*model.parameters(), *model.buffers())))
            self._note_examples([number for part in data.examples for number in part], self._is_scored)

    def on_gradients(self, context: RunContext, step: Step) -> None:
        if context.state.position.step + 1 != self._findings.step:
            return
        if not self._is_scored:
            self._note_examples(step.all_examples(), scores=True)
            step.seed_after()
        self._findings.gradient_norms = norms_by_layer(self._parts.model.named_parameters())

    def _collate_and_keep(self, examples: Any) -> Any:
        if seeds.now().step + 1 == self._findings.step and isinstance(examples, list):
            self._rows += copy.deepcopy(examples)  # as they were augmented, and before collate edits them
        return self._usual_collate(examples)

    def _note_examples(self, numbers: list[int], scores: bool) -> None:
        data = self._parts.phases.data_now(self._parts.training_data)
        are_known = len(self._rows) == len(numbers)  # __getitems__ may give a whole batch
        with weights_put_back(self._parts.model):
            self._findings.examples = [
                Example(
                    number,
                    loss_alone(self._parts.objective, copy.deepcopy(row)) if are_known and scores else None,
                    describe(None if is_stream(data) else data, number, row),
                )
                for number, row in zip(numbers, self._rows if are_known else numbers, strict=True)
            ]
