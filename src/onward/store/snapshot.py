"""A private copy of the tracked state, which the writer can take its time over."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from onward.store.manifest import TensorEntry
from onward.store.tensor_files import describe, raw_bytes
from onward.store.tracked import Captured, Tracked
from onward.store.values import memory_key

# For each floating type: the integer type of its size, and its exponent's bits. All ones is NaN or infinity.
_EXPONENTS = {
    torch.float16: (np.uint16, 0x7C00),
    torch.bfloat16: (np.uint16, 0x7F80),
    torch.float32: (np.uint32, 0x7F80_0000),
    torch.float64: (np.uint64, 0x7FF0_0000_0000_0000),
}
_CHUNK = 2**18


@dataclass
class Snapshot:
    objects: dict[str, Captured]
    left_out: dict[str, dict[str, TensorEntry]]
    trained: list[Tensor]

    def is_finite(self) -> bool:
        return all(map(is_finite, self.trained))


class Camera:
    """Takes snapshots into the same host buffers each time. Only the newest one is valid."""

    def __init__(self, tracked: Tracked, leave_out_frozen: bool) -> None:
        self._tracked = tracked
        self._buffers: dict[tuple[str, str], Tensor] = {}
        # What is frozen from the start is what the user's code will build again.
        self._rebuilt = {
            memory_key(parameter): describe(parameter)
            for module in (tracked.modules.values() if leave_out_frozen else ())
            for parameter in module.parameters()
            if not parameter.requires_grad
        }

    def take(self) -> Snapshot:
        trainable = {p.data_ptr() for p in self._tracked.parameters() if not torch.nn.parameter.is_lazy(p)}
        snapshot = Snapshot({}, {}, [])
        live: dict[tuple[str, str], Tensor] = {}
        for owner in self._tracked.parts:
            captured = snapshot.objects[owner] = self._tracked.capture(owner)
            snapshot.left_out[owner] = {}
            for name, tensor in list(captured.tensors.items()):
                built = self._rebuilt.get(memory_key(tensor)) if owner in self._tracked.modules else None
                if built is not None and describe(tensor) == built:
                    snapshot.left_out[owner][name] = built
                    del captured.tensors[name]
                else:
                    live[owner, name] = tensor

        # Stale buffers go first, so that there is never more than one copy of the state.
        self._buffers = {key: b for key, b in self._buffers.items() if key in live and _fits(b, live[key])}
        for (owner, name), tensor in live.items():
            if (owner, name) not in self._buffers:
                self._buffers[owner, name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            copy = snapshot.objects[owner].tensors[name] = self._buffers[owner, name].copy_(tensor)
            if tensor.data_ptr() in trainable:
                snapshot.trained.append(copy)
        return snapshot

    def close(self) -> None:
        self._buffers = {}


def is_finite(tensor: Tensor) -> bool:
    """With NumPy, because torch would start a second team of threads to compete with training."""
    if tensor.dtype not in _EXPONENTS:
        return True
    kind, exponent = _EXPONENTS[tensor.dtype]
    words = np.frombuffer(raw_bytes(tensor), kind)
    return all((words[at : at + _CHUNK] & exponent).max() != exponent for at in range(0, len(words), _CHUNK))


def _fits(buffer: Tensor, tensor: Tensor) -> bool:
    return buffer.shape == tensor.shape and buffer.dtype == tensor.dtype
