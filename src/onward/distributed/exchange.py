"""Computes the ordered sum of dense gradients across processes, one flat bucket after another.

Each process gets one chunk of every subtree (all-to-all), adds them in the tree's order, and hands the
result to all (all-gather). Unlike an all-reduce's, the result does not depend on where in a bucket a
number lies. A bucket is added up while the next is on its way.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from onward.distributed.group import Group, all_gather
from onward.distributed.marks import Marks
from onward.distributed.ordered_sum import Span, sum_rows
from onward.distributed.sharded.shards import as_bytes

BUCKET_BYTES = 16 * 2**20
# Kernels choose their code path by alignment, so a gradient must lie as a freshly allocated one would.
_ALIGNMENT = 512


@dataclass
class _Bucket:
    """The gradients of some parameters in one flat tensor, with a row for each subtree of this rank."""

    dtype: torch.dtype
    device: torch.device
    offsets: dict[int, int] = field(default_factory=dict)
    length: int = 0
    filled: int = 0
    held: Tensor | None = None


class Exchange:
    """Packs one pass's dense gradients into buckets, sends each as soon as it is full, and unpacks the sums.

    All ranks must give the same `parameters`, by number, in the order in which they will be ready.
    """

    def __init__(
        self, group: Group, spans: list[list[Span]], parameters: dict[int, Tensor], marks: Marks
    ) -> None:
        self._group = group
        self._marks = marks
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
                self._marks.add(number, row, gradient)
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


class _Sent(NamedTuple):
    """A bucket whose all-to-all is under way."""

    work: Any
    received: Tensor
    result: Tensor
    deliver: Callable[[Tensor], None]


class Pipeline:
    """Sums buckets across the ranks in the tree's order, adding one up while the next is being sent."""

    def __init__(self, spans: list[list[Span]], process_group: Any = None) -> None:
        self._spans = spans
        self._process_group = process_group
        self._rank = dist.get_rank(process_group)
        self._sent: _Sent | None = None
        self._returning: list[tuple[list[Any], Tensor, Callable[[Tensor], None]]] = []

    def put(self, held: Tensor, deliver: Callable[[Tensor], None]) -> None:
        """Start to sum a bucket.

        `held` has a row for each subtree of this rank, with a length that the number of ranks divides. Its
        first row is overwritten with the total, which `deliver` gets during `drain`.
        """
        processes, length = len(self._spans), held.shape[1]
        chunk = length // processes
        by_receiver = held.view(len(held), processes, chunk).transpose(0, 1).reshape(-1, chunk)
        counts = [len(spans) for spans in self._spans]
        received = held.new_empty(sum(counts), chunk)
        work = dist.all_to_all_single(
            as_bytes(received),
            as_bytes(by_receiver),
            counts,
            [len(held)] * processes,
            self._process_group,
            async_op=True,
        )
        self._add_up()
        self._sent = _Sent(work, received, held[0] if len(held) else held.new_empty(length), deliver)

    def drain(self) -> None:
        self._add_up()
        for works, total, deliver in self._returning:
            for work in works:
                work.wait()
            deliver(total)
        self._returning.clear()

    def _add_up(self) -> None:
        if (sent := self._sent) is None:
            return
        sent.work.wait()
        own = as_bytes(sum_rows(sent.received, [span for spans in self._spans for span in spans]))
        result = as_bytes(sent.result)
        if result.is_cpu:  # Gloo's all-gather copies everything twice more
            chunks = result.view(len(self._spans), -1)
            chunks[self._rank].copy_(own)
            works = [
                dist.broadcast(chunk, group=self._process_group, async_op=True, group_src=rank)
                for rank, chunk in enumerate(chunks)
            ]
        else:  # from a copy, since until it is done it would keep all that was received alive
            works = [all_gather(result, own.clone(), self._process_group, async_op=True)]
        self._returning.append((works, sent.result, sent.deliver))
        self._sent = None
