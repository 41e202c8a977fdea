"""Matches a saved optimizer's state to the model's parameters, and loads it into the new optimizers.

torch saves positions, and names only on request. Without names, the parameters of a group are taken to be in
the model's order, as `parameters()` and any filter over it load them. The shapes must then allow exactly one
assignment, or the source is refused.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from onward.checkpoint.codec.values import dtype_name
from onward.distributed.sharded.shards import local_part, shard_of
from onward.errors import OnwardError
from onward.trainer.optim.optimizers import trial_shape, trial_state
from onward.trainer.warm_start.contents import Slot
from onward.trainer.warm_start.selection import Selection, listed

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_MAX_ASSIGNMENTS = 2000
_CURE = (
    "In the script that wrote it, build the optimizer from model.named_parameters(), so that it saves the "
    "names; then load the file and save it again. Or leave out init.state."
)
Assignment = tuple[tuple[str, Slot], ...]


class StateLoader:
    """Puts saved per-parameter state into the new optimizers, if it is what they would keep.

    `Optimizer.load_state_dict` is not used: it casts, checks nothing, and brings back the old learning rate.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._groups = {
            parameter: (optimizer, group)
            for optimizer in optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        self._trial_states: dict[Any, dict[str, Any]] = {}

    def load(self, parameter: Tensor, saved: dict[str, Any], what: str) -> None:
        optimizer, group = self._groups[parameter]
        kind = id(group), parameter.dtype, parameter.ndim
        if kind not in self._trial_states:
            self._trial_states[kind] = trial_state(optimizer, group, parameter)
        trial, name = self._trial_states[kind], type(optimizer).__name__
        if saved.keys() != trial.keys():
            raise OnwardError(
                f"init.state: the optimizer state of {what} is {', '.join(saved) or 'empty'}, but {name} as "
                f"it is set now keeps {', '.join(trial) or 'none'}. Set the optimizer that trained it, with "
                "its momentum or amsgrad, or leave out init.state."
            )
        state = {}
        for key, value in saved.items():
            like = trial[key]
            if key == "step":  # a number in some optimizers and versions, and a tensor in others
                state[key] = like.new_tensor(int(value)) if isinstance(like, Tensor) else int(value)
            elif not isinstance(like, Tensor):
                state[key] = value
            else:
                is_moment = like.shape == trial_shape(parameter)
                shape = list(parameter.shape if is_moment else torch.as_tensor(value).shape)
                if (found := _described(value)) != (needed := f"{dtype_name(like)}{shape}"):
                    raise OnwardError(
                        f"init.state: {key} of {what} is {found}, but {name} needs {needed}, and state is "
                        "never cast. Build the model in the type that it had, or leave out init.state."
                    )
                state[key] = laid_out(value, parameter) if is_moment else value.to(like.device, copy=True)
        if trial:
            optimizer.state[parameter] = state


def _described(value: Any) -> str:
    return f"{dtype_name(value)}{list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def laid_out(whole: Tensor, parameter: Tensor) -> Tensor:
    """Copy a whole tensor to the parameter's device, with its strides, and sharded as it is."""
    moment = torch.empty_like(parameter, dtype=whole.dtype)
    local = local_part(moment)
    if shard := shard_of(moment):
        whole = whole.reshape(-1)[shard.start // whole.element_size() :][: local.numel()].view(local.shape)
    local.copy_(whole)
    return moment


def slots_by_name(selection: Selection, parameters: Mapping[str, Tensor]) -> dict[str, Slot]:
    """Return a source's saved optimizer state, by the model's names of the parameters."""
    contents = selection.contents
    if not contents.groups:
        raise OnwardError(
            f"init.state is set, but {contents.label} holds no optimizer's state. Give a run, or a file "
            "that holds optimizer.state_dict() too, or leave out init.state."
        )
    taken = {key: name for key, name in selection.taken.items() if name in parameters}
    found = {
        selection.weights[key].identity: slot for key, slot in _slots_by_key(selection, parameters).items()
    }
    if contents.step and not found:  # plain SGD keeps nothing, and must not pass for any other optimizer
        return dict.fromkeys(taken.values(), Slot(None, None, None))
    identities = {name: selection.weights[key].identity for key, name in taken.items()}
    return {name: found[identity] for name, identity in identities.items() if identity in found}


def _slots_by_key(selection: Selection, parameters: Collection[str]) -> dict[str, Slot]:
    """Return the slots that hold state, by the source's names. `parameters` are the model's."""
    slots = [slot for group in selection.contents.groups for slot in group if slot.read]
    keys = [_key_named(slot.name, selection.weights) if slot.name else None for slot in slots]
    named = {key: slot for key, slot in zip(keys, slots, strict=True) if key}
    return named if len(named) == len(slots) else _by_order(selection, _candidates(selection, parameters))


def _key_named(name: str, keys: Collection[str]) -> str | None:
    """Find the source's key for a name in its optimizer, which may be a wrapper's or a submodule's name."""
    if name in keys:
        return name
    bare = ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))
    found = [bare] if bare in keys else [key for key in keys if key.endswith(f".{bare}")]
    return found[0] if len(found) == 1 else None


def _candidates(selection: Selection, parameters: Collection[str]) -> list[str]:
    """List the source's keys that may be parameters.

    The file does not say, but the model does for its own.
    """
    first: dict[Hashable, str] = {}
    for key, weight in selection.weights.items():
        name = selection.taken.get(key)
        is_parameter = not key.endswith(_STATISTICS) if name is None else name in parameters
        if is_parameter:
            first.setdefault(weight.identity, key)
    return list(first.values())


def _by_order(selection: Selection, keys: list[str]) -> dict[str, Slot]:
    """Assign the keys to the groups' slots in order, and refuse unless exactly one assignment fits.

    For each count of filled slots, two assignments are enough to show an ambiguity.
    """
    groups, label = selection.contents.groups, selection.contents.label
    total = sum(map(len, groups))
    ways: dict[tuple[int, ...], list[Assignment]] = {(0,) * len(groups): [()]}
    for dealt, key in enumerate(keys, start=1):
        before, ways = ways, {}
        for filled, assignments in before.items():
            if total - sum(filled) <= len(keys) - dealt:  # the optimizer may not have had this one
                _keep_two(ways.setdefault(filled, []), assignments)
            for number, (group, at) in enumerate(zip(groups, filled, strict=True)):
                if at < len(group) and group[at].shape in (None, selection.weights[key].shape):
                    pair = ((key, group[at]),) if group[at].read else ()
                    after = (*filled[:number], at + 1, *filled[number + 1 :])
                    _keep_two(ways.setdefault(after, []), [assignment + pair for assignment in assignments])
        if len(ways) > _MAX_ASSIGNMENTS:
            raise OnwardError(f"init.state: {label} does not tell whose optimizer state is whose. {_CURE}")
    whole = [dict(assignment) for assignment in ways.get(tuple(map(len, groups)), [])]
    if not whole:
        raise OnwardError(
            f"init.state: the {total} parameters of the optimizer in {label} do not match the {len(keys)} of "
            f"its model, by order and shape. {_CURE}"
        )
    if unsure := [key for key in keys if whole[0].get(key) is not whole[-1].get(key)]:
        raise OnwardError(
            f"init.state: {label} does not tell whose optimizer state is whose, among {listed(unsure)}. "
            + _CURE
        )
    return whole[0]


def _keep_two(known: list[Assignment], assignments: list[Assignment]) -> None:
    for assignment in assignments:
        if len(known) < 2 and assignment not in known:
            known.append(assignment)
