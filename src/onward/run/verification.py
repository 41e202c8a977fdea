"""Makes every resume prove itself: records the steps after a checkpoint, and compares them at a restart."""

import secrets
import sys
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch.nn.parameter import is_lazy

from onward.checkpoint.discovery.interpreter import stack
from onward.checkpoint.identity import unseeded_hint
from onward.checkpoint.tracked import WAITING
from onward.checkpoint.users_code import is_users_code, source_digests
from onward.checkpoint.witness import Observation, Witness, WitnessFile, describe_batch, sampled_digest
from onward.distributed.slices import Sliced
from onward.errors import OnwardError
from onward.metrics.progress import say
from onward.redaction import redacted_command
from onward.run.callback import LoopCallback
from onward.run.context import RunContext
from onward.run.environment import describe_environment, reasons_for_inexactness
from onward.run.mismatches import ARGUMENTS, Mismatch, compare

_STEPS = 3


class WitnessCallback(LoopCallback):
    """Observes the steps after a checkpoint. Rank 0 records them, or compares them with an earlier record."""

    def __init__(self, refuses: bool) -> None:
        self._refuses = refuses
        self._file: WitnessFile | None = None
        self._witness: Witness | None = None
        self._sources: dict[str, str] = {}
        self._until = 0
        """The last step to observe."""
        self._verified: list[int] | None = None
        """The steps that have come out as before. None unless a comparison is under way."""
        self._seen: Observation | None = None
        self._values: dict[str, Any] = {}
        self._last_weights = ""
        self._has_begun = False
        self._said: set[str] = set()

    def on_open(self, context: RunContext) -> None:
        manifest = context.checkpointer.restorer.newest
        if context.group.is_rank_zero:
            self._file = file = WitnessFile(context.folder)
            context.held.callback(lambda: None if context.stops.is_urgent else file.wait())
            self._witness = self._file.get(context.checkpointer.witness)
        if manifest and (steps := context.group.broadcast(self._witness and [*self._witness.steps], 0)):
            self._until, self._verified = max(steps), []
            context.log.hold()

    def before_loop(self, context: RunContext) -> None:
        if self._file:
            words = ascii(redacted_command(sys.argv[1:])).encode()
            frames = (frame for frame in stack() if is_users_code(frame.f_code, frame.f_globals))
            files = {frame.f_code.co_filename for frame in frames}
            self._sources = source_digests(files)
            self._sources |= {} if context.spec.task else {ARGUMENTS: xxhash.xxh3_64_hexdigest(words)}

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._begin(context, is_last)
        self._settle(context)
        # The steps that have followed a loop's last checkpoint are those of the next loop.
        is_at_its_checkpoint = self._verified == [] and context.checkpointer.saved == context.state.progress(
            True
        )
        if (is_last and not is_at_its_checkpoint) or context.state.position.step >= self._until:
            self._conclude(context)

    def on_save(self, context: RunContext) -> None:
        checkpointer, at = context.checkpointer, context.state.position
        is_unmoved = self._verified == [] and checkpointer.saved == context.state.progress(ended=False)
        if is_unmoved:  # the same state is saved again, so its witness holds
            context.stops.forgo_witness()
            return
        self._conclude(context)
        checkpointer.witness = context.group.broadcast(secrets.token_hex(8), 0)
        self._record_from(context, at.step)

    def on_batch(self, context: RunContext, data: Sliced) -> None:
        if context.state.position.step < self._until:
            self._seen = Observation(batches={index: describe_batch(b) for index, b in data.batches.items()})
            self._last_weights = _last_weights(context)

    def on_values(self, split: str, place: tuple[int, int], values: Mapping[str, Any]) -> None:
        if self._seen:
            self._values |= {f"the logged {name}\n{split} {place}": value for name, value in values.items()}

    def after_step(self, context: RunContext) -> None:
        is_own_epoch = not context.state.position.examples and self._witness_is_open(context)
        if not (self._seen or is_own_epoch):
            return
        seen = self._seen = self._seen or Observation()
        seen.values = {name: text for name, value in self._values.items() if (text := _number(value))}
        self._values = {}
        if self._file or context.is_sharded:
            state = context.tracked.sampled_digests(context.group if context.is_sharded else None)
        if self._file:
            seen.state = state
            seen.has_moved = WAITING in seen.state or _last_weights(context) != self._last_weights
        if self._file and context.state.position.step == self._until - _STEPS + 1:
            found = context.tracked.found
            texts = {name: f"#{sampled_digest(each)}" for name, each in found.heavy_tensors().items()}
            seen.values |= {f"`{name}`\n": text for name, text in (texts | found.digests(True)).items()}

    def before_stop(self, context: RunContext) -> None:
        self._settle(context)

    def _witness_is_open(self, context: RunContext) -> bool:
        saved = context.checkpointer.saved
        epoch = saved.epoch if saved and saved.loop_ends == context.state.loop_ends else 0
        return bool(saved and saved.step < self._until and epoch + 1 == context.state.position.epoch)

    def _begin(self, context: RunContext, is_last: bool) -> None:
        restorer, step = context.checkpointer.restorer, context.state.position.step
        if restorer.manifest is None or (is_last and restorer.manifest.progress.ended):
            return
        if restorer.changes or restorer.is_open_fork:  # after which other steps are due
            self._verified = None
            context.log.release()
        if self._verified is None:
            context.log.event("verify", step, verified=None)
        if self._verified is None and not (restorer.changes or is_last):
            why = "was made by an earlier release" if restorer.manifest.format == 1 else "has no witness"
            say(f"{context.folder}: this checkpoint {why}, so this once the resume is unverified.")
            self._record_from(context, step)

    def _record_from(self, context: RunContext, step: int) -> None:
        self._until = step + _STEPS if context.checkpointer.witness else 0
        if self._file:
            environment = describe_environment() | {"is_deterministic": is_deterministic(context)}
            self._witness = Witness(
                environment=environment, processes=context.group.size, sources=self._sources
            )

    def _settle(self, context: RunContext) -> None:
        """Join what the processes have seen of the last step, and record or compare it."""
        seen, self._seen = self._seen, None
        if seen is None:
            return
        step = context.state.position.step + (seen.state is None and context.group.is_rank_zero)
        for other in context.group.collect(seen)[1:]:
            seen.batches, seen.values = other.batches | seen.batches, other.values | seen.values
        if self._verified is None:
            if self._file and self._witness and context.checkpointer.witness:
                self._witness.steps[step] = seen
                self._file.put(context.checkpointer.witness, self._witness)
        elif context.group.on_rank_zero("the witness", lambda: self._check(context, step, seen)):
            self._verified.append(step)
        else:
            self._verified, self._until = None, 0
            context.checkpointer.is_urgent = True
            context.log.release()

    def _check(self, context: RunContext, step: int, seen: Observation) -> bool:
        """Tell whether the step is as before. Raise if it is not, unless the run may go on all the same."""
        assert self._witness is not None
        was, excuses = self._witness.steps.get(step), self._excuses(context, self._witness)
        mismatch, harmless = compare(step, was, seen, is_due=not excuses) if was else (None, [])
        if mismatch is None:
            if news := [name for name in harmless if name not in self._said and not excuses]:
                self._said.update(news)
                say(f"Step {step} has the same weights as before, though this differs: {', '.join(news)}.")
            return True
        context.log.event("verify", step, verified=False, reason=mismatch.what)
        self._pass_or_refuse(context, mismatch, excuses)
        return False

    def _pass_or_refuse(self, context: RunContext, mismatch: Mismatch, excuses: list[str]) -> None:
        assert self._witness is not None
        checkpointer, lost = context.checkpointer, context.tracked.found.lost.values()
        edited = [name for name, was in self._witness.sources.items() if self._sources.get(name, was) != was]
        is_seen_before = mismatch.kind in checkpointer.accepted_causes
        if excuses and not mismatch.is_beyond_rounding:
            reason = f"{mismatch.what}, as is to be expected: {excuses[0]}"
        elif is_seen_before or checkpointer.restorer.accepts_changes or not self._refuses:
            reason = f"{mismatch.what}, which has been accepted"
            if set(edited) <= {ARGUMENTS} or any(
                each.is_sure for each in lost
            ):  # so it will happen at every restart
                checkpointer.accepted_causes.add(mismatch.kind)
        else:
            assert checkpointer.saved is not None
            unseen = context.tracked.found.changes.unseen_names()
            refusal = mismatch.refusal(context.folder, checkpointer.saved.step, edited, lost, unseen)
            newest = checkpointer.restorer.newest
            raise OnwardError(
                refusal + (unseeded_hint(context.folder, newest) if newest and not edited else "")
            )
        if not (excuses and context.log.inexact_since_start):  # which has said as much
            context.log.note_inexact(mismatch.step, reason)

    def _excuses(self, context: RunContext, witness: Witness) -> list[str]:
        """List the reasons for which equal bytes are not due."""
        manifest = context.checkpointer.restorer.newest
        assert manifest is not None
        reasons = (
            reasons_for_inexactness(witness.environment, describe_environment()) + context.log.unlike_machines
        )
        reasons += [
            reason.partition(", ")[2] for reason in context.log.inexact if "deterministic kernel" in reason
        ]
        if not (witness.environment.get("is_deterministic") and is_deterministic(context)):
            reasons.append("deterministic kernels are turned off")
        counts = {witness.processes, manifest.processes, context.group.size}
        if len(counts) > 1 and (manifest.needs_same_processes or manifest.differs_by_process):
            reasons.append("the number of processes has changed")
        return reasons

    def _conclude(self, context: RunContext) -> None:
        steps, self._verified = self._verified, None
        if steps is None:
            return
        self._until = 0
        context.log.release()
        context.log.event(
            "verify", context.state.position.step, verified=True if steps else None, steps=steps
        )
        if steps and self._witness:
            first, last = self._witness.steps.get(steps[0]), steps[-1]
            which = f"steps {steps[0]} to {last}" if len(steps) > 1 else f"step {last}"
            which = which if first and first.state is not None else f"the batch of {which}"
            lost = [f"`{each.name}`" for each in context.tracked.found.lost.values() if each.is_sure]
            doubt = f" Later ones may differ, since {lost[0]} did not come back." if lost else ""
            say(
                f"{context.folder}: verified. Computed again, {which} came out as before, bit for bit.{doubt}"
            )


def _last_weights(context: RunContext) -> str:
    """Digest a few weights, to tell cheaply whether a step has moved any."""
    optimizers = context.tracked.optimizers.values()
    return sampled_digest(
        weight
        for each in optimizers
        for weight in each.param_groups[-1]["params"][-2:]
        if not is_lazy(weight)
    )


def is_deterministic(context: RunContext) -> bool:
    is_serial = torch.get_num_threads() == 1 and not torch.cuda.is_initialized()
    on_mps = any(parameter.is_mps for parameter in context.tracked.all_parameters()[:1])
    return not on_mps and (is_serial or torch.are_deterministic_algorithms_enabled())


def _number(value: Any) -> str | None:
    if getattr(value, "shape", None) is not None and hasattr(value, "item"):
        value = value.item() if all(size == 1 for size in value.shape) else None
    return repr(value) if isinstance(value, int | float) else None
