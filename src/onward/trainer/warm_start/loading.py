"""Fills a new model from its sources.

Each source is opened as `Contents`, and a `Selection` pairs its tensors with the model's. Then they are
copied one at a time. Optimizer state follows in `give_state`, once there are optimizers.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from onward.checkpoint.codec.modules import PlainNames
from onward.checkpoint.codec.values import memory_key
from onward.checkpoint.tensor_files import describe, raw_bytes
from onward.errors import OnwardError
from onward.trainer.task import Task
from onward.trainer.warm_start.contents import Slot, reading
from onward.trainer.warm_start.optimizer_state import StateLoader, slots_by_name
from onward.trainer.warm_start.selection import Selection, listed, summary, targets_in
from onward.trainer.warm_start.settings import InitSettings
from onward.trainer.warm_start.sources import open_source
from onward.trainer.warm_start.vocabularies import require_same_ids


@dataclass
class WarmStart:
    """The result of a warm start: its report, its step, and optimizer state that is still to be loaded."""

    report: str
    step: int = 0
    _states: list[tuple[Selection, dict[str, Slot]]] = field(default_factory=list)
    is_whole: bool = False
    """No tensor is left fresh."""

    def give_state(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Load the optimizer state, once the model is on its device or sharded and has its optimizers."""
        parameters, loader = _parameters(model), StateLoader(optimizers)
        while self._states:  # popped, so that each source's tensors can be freed
            selection, slots = self._states.pop()
            contents = selection.contents
            with reading(selection.source.location), closing(contents):
                for name, slot in slots.items():
                    saved = slot.read() if slot.read else {}
                    loader.load(parameters[name], saved, f"{name} in {contents.label}")


def warm_start(model: nn.Module, sources: Sequence[InitSettings], task: Task | None = None) -> WarmStart:
    """Copy the sources' tensors into the model. With `task`, check the sources' vocabularies first."""
    live = model.state_dict()
    targets = targets_in(live, PlainNames(model))
    if lazy := [name for name, target in targets.items() if nn.parameter.is_lazy(target)]:
        raise OnwardError(f"init cannot fill {lazy[0]}, which is lazy. Call the model in initialize().")
    with ExitStack() as files:
        selections = []
        for source in sources:
            with reading(source.location):
                selections.append(Selection(source, open_source(source, files), targets))
        _require_one_source_each(selections, targets)
        if task:
            require_same_ids(task, model, selections, targets)
        states = [(each, slots_by_name(each, _parameters(model))) for each in selections if each.source.state]
        step = _common_step([selection for selection, _ in states])
        for selection in selections:
            with reading(selection.source.location):
                _copy(selection, targets)
    model.load_state_dict(live)  # the tensors are filled already; this is for load hooks and extra state

    filled = {_place(targets[name]) for selection in selections for name in selection.taken.values()}
    fresh = dict.fromkeys(name for name, target in targets.items() if _place(target) not in filled)
    with_state = {name for _, slots in states for name, slot in slots.items() if slot.read}
    return WarmStart(_report(selections, targets, fresh, with_state), step, states, not fresh)


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    plain = PlainNames(model)
    return {plain(name): parameter for name, parameter in model.named_parameters(remove_duplicate=False)}


def _place(target: Tensor) -> Hashable:
    return id(target) if target.is_sparse else memory_key(target)


def _require_one_source_each(selections: Sequence[Selection], targets: Mapping[str, Tensor]) -> None:
    claims: dict[Hashable, tuple[Selection, str]] = {}
    clashes = []
    for selection in selections:
        for key, name in selection.taken.items():
            first, first_key = claims.setdefault(_place(targets[name]), (selection, key))
            if first is not selection or (first_key != key and first.taken[first_key] == name):
                clashes.append(
                    f"{name}: {first_key} of {first.contents.label}, and {key} of {selection.contents.label}"
                )
    if clashes:
        rows = listed(clashes, "\n  ")
        raise OnwardError(
            f"init has two sources for one tensor.\n\n  {rows}\n\nLeave one out with init.only or init.skip."
        )


@torch.no_grad()
def _copy(selection: Selection, targets: Mapping[str, Tensor]) -> None:
    label, lacking = selection.contents.label, []
    filled_by: dict[Hashable, str] = {}
    for key, name in selection.taken.items():
        weight, target = selection.weights[key], targets[name]
        first = filled_by.setdefault(_place(target), key)
        if weight.left_out:
            lacking += [key] * (describe(target).checksum != weight.left_out)
        elif first == key:
            target.copy_(weight.read())
        elif weight.identity != selection.weights[first].identity and (
            raw_bytes(weight.read().to(target.dtype)) != raw_bytes(target)
        ):
            raise OnwardError(
                f"{first} and {key} differ in {label}, but are one tied tensor in the model. "
                "Add one of them to init.skip."
            )
    if lacking:
        raise OnwardError(
            f"{label} leaves out its frozen tensors ({summary(lacking, selection.weights)}), and the model "
            "has other values there. Start from what `onward export` makes of it, or add them to init.skip."
        )


def _common_step(selections: Sequence[Selection]) -> int:
    steps = {}
    for contents in (selection.contents for selection in selections):
        if contents.step is None:
            raise OnwardError(
                f"init.state is set, but {contents.label} does not tell its step. Save the number of "
                'finished steps in it under the key "step", or leave out init.state.'
            )
        steps[contents.step] = f"{contents.label} is at step {contents.step}"
    if len(steps) > 1:
        raise OnwardError(
            f"A run has one step, but {listed(steps.values())}. Keep init.state for one of them."
        )
    return next(iter(steps), 0)


def _report(
    selections: Sequence[Selection],
    names: Collection[str],
    fresh: Collection[str],
    with_state: Collection[str],
) -> str:
    """Say in a few lines what was loaded and what was not. `names` are all of the model's."""
    lines = []
    for selection in selections:
        contents, loaded = selection.contents, selection.taken.values()
        step = "" if contents.step is None else f", step {contents.step}"
        lines.append(f"Starting from {contents.label}{step}.")
        lines += _report_row("loaded", loaded, names)
        lines += _report_row("skipped", selection.skipped, selection.weights)
        lines += _report_row("unused", selection.unused, selection.weights)
        if hint := selection.hint(fresh):
            lines.append(f"  {hint}")
        if selection.source.state:
            count = sum(name in with_state for name in loaded)
            lines.append(f"  Going on from that step, with the optimizer's state for {count} parameters.")
    return "\n".join(lines + _report_row("fresh", fresh, names))


def _report_row(title: str, names: Collection[str], among: Collection[str]) -> list[str]:
    return [f"  {title:<8}{len(names):>5}  {summary(names, among)}"] if names else []
