"""An optimizer's state, under parameter names.

`Optimizer.load_state_dict` is not used: it matches by position, and casts moments to their
parameter's type, which loses bits.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from onward.checkpoint.codec.objects import ValueState
from onward.checkpoint.codec.values import Decoder, Encoder
from onward.errors import OnwardError


class OptimizerState:
    """Encodes an optimizer, and restores it in place."""

    def __init__(self, name: str, optimizer: Optimizer, owned: Callable[[], dict[Tensor, str]]) -> None:
        self.name = name
        self.optimizer = optimizer
        self._owned = owned
        self.keeps_its_groups = False
        """The user regrouped the parameters on purpose, so a restore brings back their moments alone."""

    def _loose_parameters(self) -> dict[Tensor, str]:
        """Those that no tracked module holds, such as a learnt temperature. They are saved here."""
        owned = self._owned()
        loose = [p for group in self.optimizer.param_groups for p in group["params"] if p not in owned]
        return {parameter: f"{self.name}.{index}" for index, parameter in enumerate(loose)}

    def encode(self, encoder: Encoder) -> Any:
        loose = self._loose_parameters()
        names = self._owned() | loose
        state: Any = self.optimizer.state
        groups = self.optimizer.param_groups
        return encoder.encode(
            {
                "groups": [group | {"params": [names[p] for p in group["params"]]} for group in groups],
                "state": {name: state[p] for p, name in names.items() if state.get(p)},
                "shared_state": {key: value for key, value in state.items() if not isinstance(key, Tensor)},
                "loose": {name: parameter for parameter, name in loose.items()},
            }
        )

    def restore(self, stored: Any, decoder: Decoder) -> None:
        loose = {name: parameter for parameter, name in self._loose_parameters().items()}
        parameters = {name: parameter for parameter, name in self._owned().items()} | loose
        groups = decoder.decode(stored["groups"])
        if unknown := [name for group in groups for name in group["params"] if name not in parameters]:
            raise OnwardError(
                f"The checkpoint's `{self.name}` trains {unknown[0]}, which no tracked object holds now. "
                "Nothing was written. Give `Run` the same models under the same names as before."
            )
        for name, node in stored["loose"].items():
            ValueState(loose[name]).restore(node, decoder)
        if not self.keeps_its_groups:
            self._restore_groups(
                [group | {"params": [parameters[n] for n in group["params"]]} for group in groups]
            )

        live: Any = self.optimizer.state
        restored = decoder.decode(stored["shared_state"])
        for group in self.optimizer.param_groups:
            steps_on_device = group.get("fused") or group.get("capturable")
            members = set(group["params"])
            for name, node in stored["state"].items():
                if (parameter := parameters[name]) in members:
                    state = restored[parameter] = decoder.decode_for(parameter, node, live.get(parameter))
                    for key, value in state.items():  # the checkpoint may come from another device
                        if isinstance(value, Tensor) and (value.ndim or steps_on_device or not value.is_cpu):
                            state[key] = value.to(parameter.device)
        live.clear()
        live.update(restored)

    def _restore_groups(self, groups: list[dict[str, Any]]) -> None:
        """In place, and with any groups that the run had added by then."""
        live = self.optimizer.param_groups
        del live[len(groups) :]
        for target, group in zip(live, groups, strict=False):
            target["params"][:] = group.pop("params")  # LBFGS holds on to this list
            for key, value in group.items():
                if isinstance(value, Tensor) and isinstance(target.get(key), Tensor):
                    target[key].copy_(value)
                else:
                    target[key] = value
        if added := groups[len(live) :]:
            live.extend(added)
            vars(self.optimizer)["add_param_group"] = partial(_add_unless_restored, self.optimizer, added)


def _add_unless_restored(optimizer: Optimizer, restored: list[dict[str, Any]], param_group: Any) -> None:
    """Code at the top of an epoch runs again after a restore, and torch refuses a group that it has."""
    given = param_group["params"]
    if isinstance(given, Iterator):
        given = param_group["params"] = list(given)
    entries = [given] if isinstance(given, Tensor) else given
    members = {entry[1] if isinstance(entry, tuple) else entry for entry in entries}  # named or not
    present = {id(group) for group in optimizer.param_groups}
    if not any(id(group) in present and set(group["params"]) == members for group in restored):
        type(optimizer).add_param_group(optimizer, param_group)
