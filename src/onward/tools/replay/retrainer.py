"""The trainer, made to halt at a step and to look into one on the way."""

import copy
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.utils.data import default_collate

from onward import seeds
from onward.checkpoint.identity import changes_between, table
from onward.data.streams import is_stream
from onward.distributed.slices import Step
from onward.errors import OnwardError
from onward.tools.replay.examples import describe, loss_alone, weights_put_back
from onward.tools.replay.findings import Example, Findings
from onward.trainer.config.train_config import TrainConfig
from onward.trainer.trainer import Trainer


class _Halt(BaseException):
    """Not an Exception, which the run would take for a failure."""


class Retrainer(Trainer):
    def __init__(self, train_config: TrainConfig, findings: Findings, original: str) -> None:
        super().__init__(train_config)
        self._findings = findings
        self._original = original
        self._rows: list[Any] = []
        self._unscored: Step | None = None
        self._usual_collate = self.collate or default_collate
        self.collate = self._collate_and_keep
        self.update.watch_gradients = self._note_gradients

    def train_until(self, step: int, identity: Mapping[str, Any], saves: bool) -> None:
        """`identity` is what the original had for these steps."""
        self._until, self._identity, self._saves = step, dict(identity), saves
        # Scores reach the weights only through a plateau schedule.
        if not any(
            optimizer_group.watched_metric(self.validation.best_tracker)
            for optimizer_group in self.parts.optimizer_groups
        ):
            self._identity.pop("validation data", None)
        with suppress(_Halt):
            self.train(accept_changes=True, began=time.monotonic())

    def _require_effect(self) -> None:
        """The settings are the original's, which were accepted when it ran."""

    def _take_up(self) -> int:
        if unexpected := changes_between(self._identity, self.run._boundary.resume.identity):
            raise OnwardError(
                f"{self._original} cannot be replayed: what decided step {self._findings.step} has changed."
                f"\n\n{table(unexpected)}\n\n"
                "Put the old values or files back. If the data has only moved, name it: task.train=FILE."
            )
        super()._take_up()
        self.run._boundary.ended_for_good = False
        return self._until

    def _between_steps(self, is_last: bool) -> None:
        boundary = self.run._boundary
        self._findings.inexact = boundary.journal.inexact
        if self.run.step < self._until and not is_last:
            super()._between_steps(is_last)
            boundary.ended_for_good = False  # the original had the patience to get here
            return
        if self._saves:
            super()._between_steps(is_last=False)
            boundary.save(ended=False)
        raise _Halt

    def _collate_and_keep(self, examples: Any) -> Any:
        if seeds.now().step + 1 == self._findings.step and isinstance(examples, list):
            self._rows += copy.deepcopy(examples)  # as they were augmented, and before collate edits them
        return self._usual_collate(examples)

    def _learn(self, step: Step) -> None:
        if self.run.step + 1 == self._findings.step:
            self.parts.phases.enter()
            # Scoring would build lazy layers with other noise than the step's, so it waits for the step.
            is_built = not any(map(is_lazy, (*self.model.parameters(), *self.model.buffers())))
            self._unscored = None if is_built else step
            self._note_examples(step, scores=is_built)
        super()._learn(step)

    def _note_examples(self, step: Step, scores: bool) -> None:
        data, numbers = self.parts.phases.data_now(self.parts.training_data), step._all_examples()
        are_known = len(self._rows) == len(numbers)  # __getitems__ may give a whole batch
        with weights_put_back(self.model):
            self._findings.examples = [
                Example(
                    number,
                    loss_alone(self.parts.objective, copy.deepcopy(row)) if are_known and scores else None,
                    describe(None if is_stream(data) else data, number, row),
                )
                for number, row in zip(numbers, self._rows if are_known else numbers, strict=True)
            ]

    def _note_gradients(self) -> None:
        if self.run.step + 1 != self._findings.step:
            return
        if self._unscored is not None:
            self._note_examples(self._unscored, scores=True)
            self._unscored._seed_after()
        norms = self._findings.gradient_norms
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                layer, gradient = name.rpartition(".")[0] or name, parameter.grad.cpu()
                own = torch.linalg.vector_norm(gradient.to(torch.promote_types(gradient.dtype, torch.double)))
                norms[layer] = math.hypot(norms.get(layer, 0.0), float(own))
