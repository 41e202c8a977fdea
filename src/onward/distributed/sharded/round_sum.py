"""Sums the gradients of one pass over a step's slices onto the shards, in the order of `ordered_sum`.

The ranks compute neighbouring slices at a time, a round. Each sends every other its rows of a unit's
gradients (an all-to-all, as large as a reduce-scatter), and each adds up what it gets along the tree.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from onward.distributed.group import Group, all_gather
from onward.distributed.marks import Marks
from onward.distributed.ordered_sum import OrderedSum, Subtree, add, spans_of, sum_rows
from onward.distributed.sharded.shards import as_bytes, is_sharded, local_part, sharded_like
from onward.distributed.sharded.units import Unit
from onward.errors import OnwardError

_Members = tuple[Tensor, ...]


class _Sent(NamedTuple):
    """An all-to-all that is under way."""

    work: Any
    received: Tensor
    members: _Members
    total: OrderedSum
    slices: range


class RoundSum:
    """Takes the gradients of each round, and leaves their total in `.grad`.

    Parameters that are in no unit, such as scalars, are summed in the same way and then given to all ranks.
    """

    def __init__(
        self, group: Group, units: list[Unit], parameters: list[Tensor], weights: list[float], marks: Marks
    ) -> None:
        """`weights` has each slice's factor."""
        self._group, self._units, self._weights, self._marks = group, units, weights, marks
        self._unsharded = [parameter for parameter in parameters if not is_sharded(parameter)]
        every = [*(parameter for unit in units for parameter in unit.parameters), *self._unsharded]
        self._numbers = {parameter: number for number, parameter in enumerate(every)}
        self._earlier = [parameter.grad for parameter in every]
        for parameter in every:
            parameter.grad = None
        # A slice's second backward pass through a unit has a sum of its own.
        self._sums: dict[tuple[int, ...], tuple[_Members, defaultdict[int, OrderedSum]]] = {}
        self._times_sent = Counter[tuple[int, ...]]()
        self._sent: _Sent | None = None
        self._round = self._used = 0
        self._calls: list[int] = []

    @contextmanager
    def taking(self) -> Iterator[None]:
        """Around all rounds."""
        with ExitStack() as units:
            for number, unit in enumerate(self._units):
                on_forward = partial(self._calls.append, number)
                units.enter_context(unit.handing_over(on_forward, partial(self._send, unit.parameters)))
            yield

    def take(self, index: int) -> None:
        """End the round in which this rank has computed that slice, or a stand-in."""
        for unit in self._units:
            unit.reshard()
            if any(parameter.grad is not None for parameter in unit.parameters):
                raise OnwardError(
                    "A slice has used a sharded weight outside its block's forward pass, as a penalty over "
                    "model.parameters() does, and that gradient cannot be summed over the slices. "
                    "Compute that inside the block, or after the slices, or use weight decay."
                )
        gradients = [parameter.grad for parameter in self._unsharded]
        for parameter in self._unsharded:
            parameter.grad = None
        self._send(self._unsharded, gradients)
        self._round += 1
        self._times_sent.clear()

    def holding(self) -> tuple[int, int]:
        """Give a bit for each parameter that has had a gradient here, and a digest of the units' calls."""
        return self._used, hash(tuple(self._calls))

    def finish(self, holdings: list[tuple[int, int]]) -> None:
        """Add the total to whatever `.grad` held before the pass. An unused parameter gets none."""
        if len({calls for _, calls in holdings}) > 1:
            raise OnwardError(
                "The slices of this step called different blocks of the sharded model, so some got the wrong "
                "weights. Call every block and backward() in every slice, in one order. To drop a layer or "
                "choose a head, multiply its result by 0, or keep it outside the blocks."
            )
        self._add_up()
        used, gradients = reduce(or_, (bits for bits, _ in holdings)), self._earlier
        while self._sums:
            members, sums = self._sums.pop(next(iter(self._sums)))
            flat = reduce(Tensor.add_, (each.total()[0] for each in sums.values()))
            for parameter, total in zip(members, self._unpacked(members, flat), strict=True):
                if used >> (number := self._numbers[parameter]) & 1:
                    gradients[number] = add(gradients[number], total)
        for parameter, gradient in zip(self._numbers, gradients, strict=True):
            parameter.grad = gradient

    def _send(self, parameters: Sequence[Tensor], gradients: list[Tensor | None]) -> None:
        """All ranks must send the same parameters, whichever of them their slices have used."""
        index = self._round * self._group.size + self._group.rank
        counts = index < len(self._weights) and self._weights[index]
        kinds: dict[Any, dict[Tensor, Tensor | None]] = defaultdict(dict)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if parameter.requires_grad:
                kinds[parameter.dtype, parameter.device][parameter] = gradient if counts else None
        gradients.clear()
        self._add_up()
        for alike in kinds.values():
            self._exchange(tuple(alike), self._packed(alike))

    def _packed(self, gradients: dict[Tensor, Tensor | None]) -> Tensor:
        """Lay the gradients out with a row for each rank, and let go of them."""
        first, widths = next(iter(gradients)), [self._width(parameter) for parameter in gradients]
        packed = torch.empty(self._group.size, sum(widths), dtype=first.dtype, device=first.device)
        for parameter, place in zip(list(gradients), packed.split(widths, 1), strict=True):
            # Adding -0.0 changes no bit, where adding 0.0 would turn -0.0 into 0.0.
            nothing = complex(-0.0, -0.0) if place.is_complex() else -0.0
            if (gradient := gradients.pop(parameter)) is None or not place.numel():
                place.fill_(nothing)
                continue
            flat = gradient.to_dense().reshape(-1)
            self._used |= 1 << self._numbers[parameter]
            self._marks.add(self._numbers[parameter], self._round, flat)
            full, rest = divmod(len(flat), place.shape[1])
            place[:full].copy_(flat[: len(flat) - rest].view(full, place.shape[1]))
            if full < len(place):
                place[full:].fill_(nothing)
                place[full, :rest].copy_(flat[len(flat) - rest :])
        return packed

    def _exchange(self, members: _Members, packed: Tensor) -> None:
        self._add_up()
        size, key = self._group.size, tuple(self._numbers[parameter] for parameter in members)
        _, sums = self._sums.setdefault(key, (members, defaultdict(OrderedSum)))
        total = sums[self._times_sent[key]]
        self._times_sent[key] += 1
        self._calls.append(~key[0])
        received, work = packed, None
        if size > 1:
            received = torch.empty_like(packed)
            with self._group.connected():
                work = dist.all_to_all_single(as_bytes(received), as_bytes(packed), async_op=True)
        slices = range(self._round * size, min(len(self._weights), (self._round + 1) * size))
        self._sent = _Sent(work, received, members, total, slices)
        if received.is_cpu:  # where sending takes the processor from computing, and waiting saves memory
            self._add_up()

    def _add_up(self) -> None:
        if (sent := self._sent) is None:
            return
        self._sent = None
        if sent.work:
            with self._group.connected():
                sent.work.wait()
        received, first = sent.received, sent.slices.start
        for row, index in enumerate(sent.slices):
            if self._weights[index] not in (0, 1):
                received[row].mul_(self._weights[index])
        for start, size in spans_of(sent.slices):
            rows = received[start - first :][:size]
            sent.total.add(Subtree(start, size, {0: sum_rows(rows, [(n, 1) for n in range(size)])}))
        for subtree in sent.total.subtrees if len(received) > 1 else ():
            if subtree.first >= first:  # or it would keep the other rows alive
                subtree.gradients[0] = subtree.gradients[0].clone()

    def _unpacked(self, members: _Members, flat: Tensor) -> list[Tensor]:
        widths = [self._width(parameter) for parameter in members]
        if is_sharded(members[0]):
            parts = zip(members, map(local_part, members), flat.split(widths), strict=True)
            # Through .data, so that each gradient has a version counter of its own.
            return [sharded_like(p, part[: own.numel()].view(own.shape).data) for p, own, part in parts]
        rows = flat[None]
        if self._group.size > 1:
            rows = flat.new_empty(self._group.size, len(flat))
            with self._group.connected():
                all_gather(as_bytes(rows).view(-1), as_bytes(flat))
        return [
            torch.empty_like(p.detach()).copy_(part.reshape(-1)[: p.numel()].view(p.shape))
            for p, part in zip(members, rows.split(widths, 1), strict=True)
        ]

    def _width(self, parameter: Tensor) -> int:
        """Count the numbers in one rank's rows, with FSDP's padding."""
        rows = parameter.shape[0] if parameter.ndim else 1
        return -(-rows // self._group.size) * (parameter.numel() // max(1, rows))
