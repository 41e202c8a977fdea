"""Sends each rank a message of its own."""

from itertools import accumulate, pairwise

import torch
import torch.distributed as dist

from onward.distributed.group import Group


def all_to_all(group: Group, messages: list[bytes]) -> list[bytes]:
    """Send `messages[rank]` to each rank, and return what each has sent to this one."""
    messages = [b"\0" + message for message in messages]  # a buffer may not be empty
    sizes = torch.tensor(list(map(len, messages)), device="cpu")
    coming = torch.empty_like(sizes)
    with group.connected():
        dist.all_to_all_single(coming, sizes, group=group.channel)
        received, sent = bytearray(int(coming.sum())), bytearray().join(messages)
        tensors = [torch.frombuffer(each, dtype=torch.uint8) for each in (received, sent)]
        dist.all_to_all_single(tensors[0], tensors[1], coming.tolist(), sizes.tolist(), group.channel)
    bounds = pairwise(accumulate(coming.tolist(), initial=0))
    return [bytes(received[start + 1 : end]) for start, end in bounds]
