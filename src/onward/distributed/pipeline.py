"""The ordered sum across processes, for one flat bucket after another.

Each process gets one chunk of every subtree (all-to-all), adds them in the tree's order, and hands the
result to all (all-gather). Unlike an all-reduce's, the result does not depend on where in a bucket a
number lies. A bucket is added up while the next is on its way.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from onward.distributed.group import all_gather
from onward.distributed.ordered_sum import Span, sum_rows


class _Sent(NamedTuple):
    work: Any
    received: Tensor
    result: Tensor
    deliver: Callable[[Tensor], None]


class Pipeline:
    def __init__(self, spans: list[list[Span]], process_group: Any = None) -> None:
        self._spans = spans
        self._process_group = process_group
        self._rank = dist.get_rank(process_group)
        self._sent: _Sent | None = None
        self._returning: list[tuple[list[Any], Tensor, Callable[[Tensor], None]]] = []

    def put(self, held: Tensor, deliver: Callable[[Tensor], None]) -> None:
        """`held` has a row for each subtree of this process, whose length the processes divide.

        Its first row is overwritten with the total, which `deliver` gets during `drain`.
        """
        processes, length = len(self._spans), held.shape[1]
        chunk = length // processes
        by_receiver = held.view(len(held), processes, chunk).transpose(0, 1).reshape(-1, chunk)
        counts = [len(spans) for spans in self._spans]
        received = held.new_empty(sum(counts), chunk)
        work = dist.all_to_all_single(
            _bytes(received),
            _bytes(by_receiver),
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
        own = _bytes(sum_rows(sent.received, [span for spans in self._spans for span in spans]))
        result = _bytes(sent.result)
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


def _bytes(tensor: Tensor) -> Tensor:
    """Not every type can travel as itself."""
    return tensor.contiguous().view(torch.uint8)
