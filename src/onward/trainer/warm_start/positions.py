"""Finds the parameter behind each position of a saved optimizer, and refuses to guess.

torch saves positions, and names only on request. Within a group, parameters are taken to stand in the
model's order, as `parameters()` and any filter over it give them. The shapes must then leave one reading.
"""

from collections.abc import Collection, Hashable

from onward.errors import OnwardError
from onward.trainer.warm_start.contents import Slot
from onward.trainer.warm_start.names import listed
from onward.trainer.warm_start.selection import Selection

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_MOST_READINGS = 2000
_CURE = (
    "In the script that wrote it, build the optimizer from model.named_parameters(), so that it saves the "
    "names; then load the file and save it again. Or leave out init.state."
)
Reading = tuple[tuple[str, Slot], ...]


def slots_by_key(selection: Selection, parameters: Collection[str]) -> dict[str, Slot]:
    """Those that hold state, by the source's names. `parameters` are the model's."""
    slots = [slot for group in selection.contents.groups for slot in group if slot.read]
    keys = [_key_named(slot.name, selection.weights) if slot.name else None for slot in slots]
    named = {key: slot for key, slot in zip(keys, slots, strict=True) if key}
    return named if len(named) == len(slots) else _by_order(selection, _candidates(selection, parameters))


def _key_named(name: str, keys: Collection[str]) -> str | None:
    """The optimizer may have been built from a wrapper, or from a part of what was saved."""
    if name in keys:
        return name
    bare = ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))
    found = [bare] if bare in keys else [key for key in keys if key.endswith(f".{bare}")]
    return found[0] if len(found) == 1 else None


def _candidates(selection: Selection, parameters: Collection[str]) -> list[str]:
    """The file does not mark its buffers. The model tells, for those that it takes."""
    first: dict[Hashable, str] = {}
    for key, weight in selection.weights.items():
        name = selection.taken.get(key)
        is_parameter = not key.endswith(_STATISTICS) if name is None else name in parameters
        if is_parameter:
            first.setdefault(weight.identity, key)
    return list(first.values())


def _by_order(selection: Selection, keys: list[str]) -> dict[str, Slot]:
    """Deals the keys out in turn. Of each way to fill the groups so far, two readings are enough."""
    groups, label = selection.contents.groups, selection.contents.label
    total = sum(map(len, groups))
    ways: dict[tuple[int, ...], list[Reading]] = {(0,) * len(groups): [()]}
    for dealt, key in enumerate(keys, start=1):
        before, ways = ways, {}
        for filled, readings in before.items():
            if total - sum(filled) <= len(keys) - dealt:  # the optimizer may not have had this one
                _note(ways.setdefault(filled, []), readings)
            for number, (group, at) in enumerate(zip(groups, filled, strict=True)):
                if at < len(group) and group[at].shape in (None, selection.weights[key].shape):
                    pair = ((key, group[at]),) if group[at].read else ()
                    after = (*filled[:number], at + 1, *filled[number + 1 :])
                    _note(ways.setdefault(after, []), [reading + pair for reading in readings])
        if len(ways) > _MOST_READINGS:
            raise OnwardError(f"init.state: {label} does not tell whose optimizer state is whose. {_CURE}")
    whole = [dict(reading) for reading in ways.get(tuple(map(len, groups)), [])]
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


def _note(known: list[Reading], readings: list[Reading]) -> None:
    for reading in readings:
        if len(known) < 2 and reading not in known:
            known.append(reading)
