"""Notes what one process has added to a step's gradient, so that a wrong total can be traced to it."""

import torch
import xxhash
from torch import Tensor

from onward.distributed.sharded.shards import local_part


class Marks:
    """Holds each partial gradient's sum, which is cheap and shows gross faults. If exact, a digest too."""

    def __init__(self, is_exact: bool = False) -> None:
        self._sums: dict[tuple[int, int], Tensor] = {}
        self._digests: dict[tuple[int, int], str] | None = {} if is_exact else None

    def add(self, parameter: int, subtree: int, gradient: Tensor) -> None:
        self._sums[parameter, subtree] = gradient.sum()
        if self._digests is not None:
            self._digests[parameter, subtree] = digest_of([gradient])

    def summary(self) -> tuple[str, str | None]:
        """Give one digest of the sums, and one of all the bytes."""
        exact = (
            None
            if self._digests is None
            else xxhash.xxh3_64_hexdigest(repr(sorted(self._digests.items())).encode())
        )
        return digest_of([self._sums[key] for key in sorted(self._sums)]), exact


def digest_of(tensors: list[Tensor]) -> str:
    running = xxhash.xxh3_64()
    for tensor in tensors:
        local = local_part(tensor)
        if local.numel():
            running.update(local.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return running.hexdigest()
