"""A module's state: weights and buffers under its own key names, modes, and what is frozen."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from onward.checkpoint.codec.values import Decoder, Encoder, dtype_name, memory_key
from onward.errors import OnwardError

_SHOWN_MISFITS = 12
_EXTRA_STATE = "_extra_state"  # how torch ends the key of what get_extra_state() gives


class ModuleState:
    """Encodes a module, and restores it in place."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name = name
        self.module = module
        self._built_buffers = self._buffer_shapes()

    def encode(self, encoder: Encoder) -> Any:
        plain = PlainNames(self.module)
        weights = {plain(key): None if is_lazy(v) else v for key, v in self.module.state_dict().items()}
        weights |= {key: v.detach() for key, v in weights.items() if isinstance(v, nn.Parameter)}  # by a hook
        modes = {plain(name): module.training for name, module in self.module.named_modules()}
        return {
            "weights": encoder.encode(weights),
            "in_eval_mode": [name for name, training in modes.items() if not training],
            "frozen": [plain(name) for name, p in self.module.named_parameters() if not p.requires_grad],
            "reshaped": [
                name for name, s in self._buffer_shapes().items() if s != self._built_buffers.get(name)
            ],
        }

    def restore(self, state: Any, decoder: Decoder) -> None:
        self.restore_weights(state, decoder)
        plain = PlainNames(self.module)
        in_eval_mode, frozen = set(state["in_eval_mode"]), set(state["frozen"])
        for name, module in self.module.named_modules():
            module.training = plain(name) not in in_eval_mode
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad = plain(name) not in frozen

    def restore_weights(self, state: Any, decoder: Decoder) -> None:
        plain = PlainNames(self.module)
        stored = state["weights"]
        # A buffer that the run itself made, resized or retyped (a growing queue) is no change of the model.
        owners = {plain(name): module for name, module in self.module.named_modules()}
        for key in set(state["reshaped"]) & stored.keys():
            owner, _, attribute = key.rpartition(".")
            if owner in owners:
                owners[owner].register_buffer(attribute, decoder.decode(stored[key]))

        live = self.module.state_dict()
        self._require_fit(stored, {plain(key): value for key, value in live.items()}, plain, decoder)
        loaded: Any = OrderedDict()
        loaded._metadata = getattr(live, "_metadata", None)
        for key, value in live.items():
            node = stored[plain(key)]
            if key.endswith(_EXTRA_STATE):
                loaded[key] = decoder.decode(node)
            else:
                loaded[key] = value if node is None else _decode_weight(node, value, decoder)
        # The tensors are filled already. This is for load hooks, extra state and lazy modules.
        self.module.load_state_dict(loaded)

    def _require_fit(
        self, stored: dict[str, Any], live: dict[str, Any], plain: "PlainNames", decoder: Decoder
    ) -> None:
        was, now = dict.fromkeys(stored, "present"), dict.fromkeys(live, "present")
        parameters = {plain(name) for name, _ in self.module.named_parameters(remove_duplicate=False)}
        first_at: dict[Any, tuple[str, str]] = {}
        for key, node in stored.items():
            value: Any = live.get(key)
            if not isinstance(node, dict) or "$tensor" not in node:
                continue
            if is_lazy(value) or key.endswith(_EXTRA_STATE):
                continue
            entry = decoder.entries[node["$tensor"]["name"]]
            was[key] = f"{entry.dtype}{entry.shape}"
            if isinstance(value, Tensor) and value.layout is torch.strided:
                now[key] = f"{dtype_name(value)}{list(value.shape)}"
                first, checksum = first_at.setdefault(memory_key(value), (key, entry.checksum))
                if checksum != entry.checksum and key in parameters:  # one of the two would be lost
                    now[key] = f"tied to {first}"
        misfits = [key for key in was | now if was.get(key) != now.get(key)]
        if misfits:
            rows = [f"  {key}: was {was.get(key, 'absent')}, now {now.get(key, 'absent')}" for key in misfits]
            if len(rows) > _SHOWN_MISFITS:
                rows[_SHOWN_MISFITS:] = [f"  and {len(rows) - _SHOWN_MISFITS} more"]
            raise OnwardError(
                f"The checkpoint does not fit `{self.name}` as it is built now.\n\n"
                + "\n".join(rows)
                + "\n\n"
                "Nothing was written. Build the model as before, or train the new one in another folder."
            )

    def _buffer_shapes(self) -> dict[str, Any]:
        plain = PlainNames(self.module)
        buffers = self.module.named_buffers(remove_duplicate=False)
        return {plain(name): (b.shape, b.dtype) for name, b in buffers if not is_lazy(b)}


def _decode_weight(node: Any, live: Any, decoder: Decoder) -> Any:
    weight = decoder.decode(node, live)
    is_broadcast = isinstance(live, Tensor) and not is_lazy(live) and 0 in live.stride()
    # Nothing can be copied into a broadcast tensor, and nothing need be while it is a constant.
    return (
        live if is_broadcast and not live.is_sparse and torch.equal(weight.to(live.device), live) else weight
    )


class PlainNames:
    """Takes the parts that `torch.compile` and the data-parallel wrappers add out of a key."""

    def __init__(self, module: nn.Module) -> None:
        wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
        # By type, because a model may have a submodule of its own called "module".
        self._wrapped = {
            f"{name}.module".lstrip(".") for name, sub in module.named_modules() if isinstance(sub, wrappers)
        }

    def __call__(self, key: str) -> str:
        if not self._wrapped and "_orig_mod" not in key:
            return key
        parts = key.split(".")
        return ".".join(
            part
            for index, part in enumerate(parts)
            if part != "_orig_mod" and ".".join(parts[: index + 1]) not in self._wrapped
        )
