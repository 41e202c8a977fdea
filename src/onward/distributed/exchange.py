"""Packs one pass's dense gradients into buckets, sends each as soon as it is full, and unpacks the sums."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from onward.distributed.group import Group
from onward.distributed.ordered_sum import Span
from onward.distributed.pipeline import Pipeline

BUCKET_BYTES = 16 * 2**20
# Kernels choose their code path by alignment, so a gradient must lie as a freshly allocated one would.
_ALIGNMENT = 512


@dataclass
class _Bucket:
    dtype: torch.dtype
    device: torch.device
    offsets: dict[int, int] = field(default_factory=dict)
    length: int = 0
    filled: int = 0
    held: Tensor | None = None


class Exchange:
    """All processes must give the same `parameters`, by number, in the order in which they will be ready."""

    def __init__(self, group: Group, spans: list[list[Span]], parameters: dict[int, Tensor]) -> None:
        self._group = group
        self._parameters = parameters
        self._rows = len(spans[group.rank])
        self._pipeline = Pipeline(spans)
        self._unsent: list[_Bucket] = []
        self._bucket_of: dict[int, _Bucket] = {}
        self._totals: dict[int, Tensor] = {}
        bucket_bytes = BUCKET_BYTES * max(1, group.size // 32)  # so that no message gets too small
        filling: dict[tuple[torch.dtype, torch.device], _Bucket] = {}
        for number, parameter in parameters.items():
            kind = parameter.grad_dtype or parameter.dtype, parameter.device
            limit = bucket_bytes // (4 if parameter.is_cpu else 1)  # on a CPU, it then stays in the cache
            if kind not in filling or filling[kind].length * kind[0].itemsize >= limit:
                filling[kind] = _Bucket(*kind)
                self._unsent.append(filling[kind])
            bucket = self._bucket_of[number] = filling[kind]
            bucket.offsets[number] = bucket.length
            bucket.length += _rounded_up(max(1, parameter.numel()), _ALIGNMENT // kind[0].itemsize)

    def awaits(self, number: int) -> bool:
        return number in self._bucket_of

    def put(self, number: int, partial_sums: list[Tensor | None]) -> None:
        """Take a parameter's sum in each of this process's subtrees."""
        bucket, parameter = self._bucket_of.pop(number), self._parameters[number]
        if bucket.held is None:
            length = _rounded_up(bucket.length, self._group.size)
            bucket.held = torch.empty(self._rows, length, dtype=bucket.dtype, device=bucket.device)
        for row, gradient in enumerate(partial_sums):
            place = _laid_out_like(
                parameter, bucket.held, row * bucket.held.shape[1] + bucket.offsets[number]
            )
            if gradient is None:  # adding -0.0 changes no bit, where adding 0.0 would turn -0.0 into 0.0
                place.fill_(complex(-0.0, -0.0) if place.is_complex() else -0.0)
            else:
                place.copy_(gradient)
        bucket.filled += 1
        while self._unsent and self._unsent[0].filled == len(self._unsent[0].offsets):
            full = self._unsent.pop(0)
            assert full.held is not None
            with self._group.connected():
                self._pipeline.put(full.held, partial(self._unpack, full.offsets))

    def finish(self) -> dict[int, Tensor]:
        assert not self._bucket_of
        with self._group.connected():
            self._pipeline.drain()
        return self._totals

    def _unpack(self, offsets: dict[int, int], total: Tensor) -> None:
        if self._rows > 1:  # or the gradients would keep the other rows alive
            total = total.clone()
        for number, offset in offsets.items():
            # Through .data, so that each gradient has a version counter of its own.
            self._totals[number] = _laid_out_like(self._parameters[number], total, offset).data


def _laid_out_like(parameter: Tensor, flat: Tensor, offset: int) -> Tensor:
    model = parameter if parameter.is_contiguous() else torch.empty_like(parameter, device="meta")
    return flat.as_strided(model.shape, model.stride(), offset)


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
