"""Computes something of whole tensors whose parts lie on several ranks, without every rank gathering all.

Each tensor is put together on one rank, its owner. So a rank sends and receives only about its own share.
"""

import heapq
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from onward.distributed.sharded.shards import as_bytes

_BYTES_AT_A_TIME = 2**24


def owned_wholes(
    parts: Sequence[Tensor], sizes: Sequence[Sequence[int]], process_group: Any
) -> Iterator[tuple[int, Tensor]]:
    """Yield the number and the bytes of each tensor that this rank owns. All ranks must run it to its end.

    `parts` are this rank's. `sizes` gives, for each tensor, the bytes of its part on every rank.
    """
    rank, ranks = dist.get_rank(process_group), range(dist.get_world_size(process_group))
    for by_owner in _turns([sum(each) for each in sizes], len(ranks)):
        own = by_owner[rank]
        sent = torch.cat([as_bytes(parts[number].reshape(-1)) for owned in by_owner for number in owned])
        sent_sizes = [sum(sizes[number][rank] for number in owned) for owned in by_owner]
        received_sizes = [sum(sizes[number][source] for number in own) for source in ranks]
        received = sent.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, process_group)
        del sent
        pieces = received.split([sizes[number][source] for source in ranks for number in own] or [0])
        for place, number in enumerate(own):
            # Kernels choose their code path by alignment, so each must lie as if freshly allocated.
            yield number, received if len(own) == 1 else torch.cat(pieces[place :: len(own)])


def _turns(sizes: list[int], ranks: int) -> Iterator[list[list[int]]]:
    """Deal the tensors out by size, a large one or some small ones to each rank at a time."""
    waiting = sorted(range(len(sizes)), key=sizes.__getitem__)
    while waiting:
        by_owner: list[list[int]] = [[] for _ in range(ranks)]
        loads = [(0, rank) for rank in range(ranks)]
        while waiting and (not loads[0][0] or loads[0][0] + sizes[waiting[-1]] <= _BYTES_AT_A_TIME):
            (load, rank), number = loads[0], waiting.pop()
            heapq.heapreplace(loads, (load + sizes[number], rank))
            by_owner[rank].append(number)
        yield by_owner
