"""All that a run tracks, as one thing to capture, compare and restore."""

import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from onward.checkpoint.codec.gradients import GradientState
from onward.checkpoint.codec.instances import Classes, InstanceDecoder, InstanceEncoder
from onward.checkpoint.codec.modules import ModuleState, PlainNames
from onward.checkpoint.codec.objects import HeldState, ValueState, generator_state, object_state
from onward.checkpoint.codec.optimizers import OptimizerState
from onward.checkpoint.codec.values import Decoder, Encoder, dtype_name
from onward.checkpoint.codec.wrapped import with_wrappers_opened
from onward.checkpoint.discovery.found import FoundState
from onward.checkpoint.manifest import FOUND, STATE, TensorEntry, checksum, state_digest
from onward.checkpoint.reading import Checkpoint
from onward.checkpoint.tensor_files import describe, read_into
from onward.checkpoint.witness import sampled_digest
from onward.distributed.group import Group
from onward.distributed.sharded.shards import Shard, address
from onward.distributed.sharded.units import units_of
from onward.errors import OnwardError

GRADIENTS = "run.gradients"
WAITING = "the gradients"  # as a witness names those that await an optimizer step
STREAM = "run.stream"
EPOCH_START = "run.epoch_start"


class Part(Protocol):
    """Encodes and restores one tracked object."""

    def encode(self, encoder: Encoder) -> Any: ...

    def restore(self, stored: Any, decoder: Decoder, /) -> None: ...


class Place(Protocol):
    """Holds how far the data has been read."""

    def state(self) -> dict[str, Any] | None: ...

    def resume(self, state: dict[str, Any] | None) -> None: ...


class Captured(NamedTuple):
    """One object's encoded state, with its tensors."""

    kind: str
    state: Any
    tensors: dict[str, Tensor]
    shards: dict[str, Shard]


class Tracked:
    """Holds the tracked objects, each with the codec of its state."""

    def __init__(self, objects: Mapping[str, Any], stateless: Collection[str], is_own_loop: bool) -> None:
        """The objects named in `stateless` have no `state_dict`, so all their state is found."""
        self.state: dict[Any, Any] = {}
        self._is_own_loop = is_own_loop
        self._build(objects, stateless, ignored=[])

    def begin_again(self, objects: Mapping[str, Any], stateless: Collection[str]) -> None:
        """Track these for the run's next loop, and look for its state afresh."""
        self.close()
        self._build(objects, stateless, self.found.ignored)

    def _build(self, objects: Mapping[str, Any], stateless: Collection[str], ignored: list[str]) -> None:
        self.objects = with_wrappers_opened(objects)
        if bad := [name for name in self.objects if not re.fullmatch(r"\w{1,100}", name, re.ASCII)]:
            raise OnwardError(f"{bad[0]!r} will name a file, so use only letters, digits and underscores.")
        self.modules = {name: value for name, value in self.objects.items() if isinstance(value, nn.Module)}
        for unit in units_of(self.modules.values()):
            unit.keep_sharded()
        self.optimizers = {
            name: value for name, value in self.objects.items() if isinstance(value, Optimizer)
        }
        self._generators = {name: s for name, value in self.objects.items() if (s := generator_state(value))}
        members = [*self.objects.values(), *(sub for each in self.modules.values() for sub in each.modules())]
        self._classes = Classes(members)
        self.found = FoundState(self.objects, self._classes, sees_stack=self._is_own_loop)
        self.found.ignored += ignored
        self._found_optimizers: dict[str, Optimizer] = {}
        self._found_parameters: dict[Tensor, str] = {}  # which may be given to an optimizer later

        # In the order of restoring. Optimizers follow schedulers, since loading one may set the rate.
        self.parts: dict[str, Part] = {name: ModuleState(name, m) for name, m in self.modules.items()}
        for name, value in sorted(self.objects.items(), key=lambda item: item[0] in self.optimizers):
            if name in self.optimizers and _has_plain_state(value):
                self.parts[name] = OptimizerState(name, value, self._owned_parameters)
            elif name not in self.modules and name not in stateless:
                self.parts[name] = self._generators.get(name) or object_state(name, value)
        self._gradients = GradientState(
            lambda: self._found_parameters | self.named_parameters(), self.optimizers.values()
        )
        self.stream = HeldState()
        """A stream's place. The stream itself arrives only with the loop, after the restore."""
        self._epoch_start = HeldState()
        self.parts |= {GRADIENTS: self._gradients, STREAM: self.stream, EPOCH_START: self._epoch_start}
        self.parts[STATE] = ValueState(self.state)

    def kind(self, name: str) -> str:
        """What a checkpoint's object must have been, for its state to suit the one tracked now."""
        value = self.objects.get(name)
        return "module" if name in self.modules else "value" if value is None else type(value).__name__

    def capture(self, name: str) -> Captured:
        encoder = (
            InstanceEncoder(name, self._classes, self.objects) if name in self.objects else Encoder(name)
        )
        state = (self.found if name == FOUND else self.parts[name]).encode(encoder)
        return Captured(self.kind(name), state, encoder.tensors, encoder.shards)

    def sampled_digests(self, ranks: Group | None = None) -> dict[str, str]:
        """Give a cheap digest of each thing that a step moves, by the name that a message gives it."""
        in_use = self._gradients.found_in_use
        optimizers = self.optimizers | {
            name: each for name, each in self._found_optimizers.items() if name in in_use
        }
        owned = self._owned_parameters()
        groups: dict[str, list[Any]] = {
            f"`{name}`": list(module.state_dict().values()) for name, module in self.modules.items()
        }
        for name, optimizer in optimizers.items():
            members = [each for group in optimizer.param_groups for each in group["params"]]
            moments = [value for each in members for value in tree_leaves(optimizer.state.get(each))]
            groups[f"`{name}`"] = [*(each for each in members if each not in owned), *moments]
        groups[WAITING] = self._gradients.waiting()
        tensors = {
            name: [t for t in group if isinstance(t, Tensor) and not is_lazy(t)]
            for name, group in groups.items()
        }
        return {name: sampled_digest(group, ranks) for name, group in tensors.items() if group}

    def begin_loop(self, data: Mapping[str, Any]) -> None:
        """Start looking for state. The gradients of an optimizer that is found count like the others."""
        whole = (
            value
            for name, value in self.objects.items()
            if name in self._generators or isinstance(value, Tensor)
        )
        groups = (each.param_groups for each in self.optimizers.values())
        self.found.begin(data, [self.state, *whole, *(item for each in groups for item in (each, *each))])
        optimizers, parameters = self.found.optimizers(), self.found.parameters()
        self._gradients.watch(optimizers, parameters)
        self._found_optimizers, self._found_parameters = optimizers, parameters

    @property
    def has_optimizers(self) -> bool:
        return bool(self.optimizers or self._gradients.found_in_use)

    def restore_found(self, checkpoint: Checkpoint, restore: Callable[[Any, Decoder], None]) -> None:
        with checkpoint:
            restore_part(checkpoint, FOUND, restore, device=self._device(checkpoint))

    def digest(self, name: str) -> str:
        captured = self.capture(name)
        return state_digest(captured.state, {key: describe(t) for key, t in captured.tensors.items()})

    def restore(self, checkpoint: Checkpoint, names: Collection[str]) -> None:
        device = self._device(checkpoint)
        with checkpoint:
            for name in filter(names.__contains__, self.parts):
                restore_part(checkpoint, name, partial(self._restore, name), device=device)

    def adopt(self, name: str, other: Captured) -> None:
        """Take a state that another process has sent, or that was copied earlier. Shards stay as they are."""
        kept = {
            key: TensorEntry(dtype=dtype_name(other.tensors[key]), shape=shard.shape, checksum="")
            for key, shard in other.shards.items()
        }
        self._restore(name, other.state, self.decoder_of(other.tensors, kept))

    def decoder_of(self, tensors: Mapping[str, Tensor], left_out: Mapping[str, TensorEntry]) -> Decoder:
        """Make a decoder that reads from memory. What is left out stays as it is."""

        def fill(key: str, target: Tensor) -> None:
            if key not in left_out:
                target.copy_(tensors[key])

        entries = {key: describe(tensor) for key, tensor in tensors.items()}
        return Decoder({**entries, **left_out}, fill, device=self._device(None))

    def _restore(self, name: str, stored: Any, source: Decoder) -> None:
        self.parts[name].restore(
            stored, InstanceDecoder(source, self._off_limits(name), self._classes, self.objects)
        )

    def begin_epoch(self, is_replayed: bool) -> None:
        """The code at the top of an epoch runs again after a restart. To draw the same subset or halve the
        same weight, it gets the generators and `run.state` as they were the first time."""
        if not is_replayed:
            self.found.begin_epoch()
            captured = {name: self.capture(name) for name in (*self._generators, STATE)}
            self._epoch_start.value = {
                name: [c.state, {key: tensor.clone() for key, tensor in c.tensors.items()}]
                for name, c in captured.items()
            }
            return
        for name, (state, tensors) in (self._epoch_start.value or {}).items():
            if name in self.parts:
                self.adopt(name, Captured("", state, tensors, {}))

    def end_epoch(self) -> None:
        self._epoch_start.value = None
        self.found.end_epoch()

    def holders_of_weights(self) -> list[str]:
        """The user's objects that a score may depend on."""
        others = {*self.optimizers, *self._generators}
        return [name for name in self.objects if name in self.parts and name not in others]

    def optimizer_steps(self) -> Counter[int]:
        """How many each optimizer has taken in this start."""
        return self._gradients.steps_by_optimizer.copy()

    @property
    def steps_of_all_optimizers(self) -> int:
        return self._gradients.optimizer_steps

    def parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.named_parameters() if parameter.requires_grad]

    def all_parameters(self) -> list[Tensor]:
        return list(self.named_parameters())

    def marks(self) -> dict[str, Any]:
        others = {STATE: _mark(self.state, False), "An optimizer": self._gradients.optimizer_steps}
        return self.generator_marks() | others

    @property
    def generator_marks(self) -> Callable[[], dict[str, Any]]:
        """Not a method, or a spawned loader worker would be sent all that is tracked."""
        parts = self._generators
        return lambda: {f"The generator `{name}`": _mark(part.get(), True) for name, part in parts.items()}

    def close(self) -> None:
        self._gradients.close()

    def _device(self, checkpoint: Checkpoint | None) -> torch.device | None:
        """Where the model is now. None if it says nothing of where an accelerator's tensors belong."""
        devices = [parameter.device for parameter in self.named_parameters()]
        if accelerator := next((device for device in devices if device.type != "cpu"), None):
            return accelerator
        modules = (
            [o for o in checkpoint.manifest.objects.values() if o.kind == "module"] if checkpoint else []
        )
        nodes = (node for module in modules for node in module.state["weights"].values())
        has_moved = any(isinstance(node, dict) and "device" in node.get("$tensor", ()) for node in nodes)
        return torch.device("cpu") if has_moved else None

    def _off_limits(self, name: str) -> list[int]:
        """An entry of run.state may be a view of a weight now, and have been a copy when it was saved."""
        if name != STATE:
            return []
        tensors = [t for module in self.modules.values() for t in (*module.parameters(), *module.buffers())]
        return [address(t) for t in tensors if not is_lazy(t) and not t.is_sparse]

    def _owned_parameters(self) -> dict[Tensor, str]:
        names: dict[Tensor, str] = {}
        for owner, module in sorted(self.modules.items()):
            plain = PlainNames(module)
            for name, parameter in module.named_parameters():
                names.setdefault(parameter, f"{owner}.{plain(name)}")
        for name, value in self.objects.items():
            if isinstance(value, Tensor) and value.is_leaf:
                names.setdefault(value, name)
        return names

    def named_parameters(self) -> dict[Tensor, str]:
        names = self._owned_parameters()
        for owner, optimizer in [*sorted(self.optimizers.items()), *self._found_optimizers.items()]:
            for number, group in enumerate(optimizer.param_groups):
                for index, parameter in enumerate(group["params"]):
                    names.setdefault(parameter, f"{owner}.{number}.{index}")
        return names


def restore_part(
    checkpoint: Checkpoint,
    name: str,
    restore: Any,
    device: torch.device | None = None,
) -> None:
    stored = checkpoint.manifest.objects[name]
    decoder = Decoder(stored.tensors, partial(read_into, checkpoint, name), device=device)
    try:
        restore(stored.state, decoder)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, OverflowError) as error:
        raise OnwardError(
            f"`{name}` does not take its state from {checkpoint} ({type(error).__name__}: {error}). "
            "Nothing was written. Build it as it was built when the run began."
        ) from error


def _has_plain_state(optimizer: Optimizer) -> bool:
    kind = type(optimizer)
    return kind.state_dict is Optimizer.state_dict and kind.load_state_dict is Optimizer.load_state_dict


def _mark(value: Any, whole: bool) -> Any:
    """Cheap to take at every step. Unless `whole`, a long history counts by its length and its end."""
    if isinstance(value, Tensor):
        # Not describe(), which asks CUDA whether the memory is pinned. A forked worker must not.
        return checksum(value.numpy().tobytes()) if whole else (id(value), value._version)
    if isinstance(value, np.ndarray):
        return checksum(value.tobytes())
    if isinstance(value, dict | list | tuple | deque):
        items = reversed(value.items() if isinstance(value, dict) else value)
        return len(value), [_mark(item, whole) for item in islice(items, None if whole else 256)]
    return len(value) if isinstance(value, set) else repr(value)
