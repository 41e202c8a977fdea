"""Makes an epoch over the user's own `DataLoader` depend on nothing that earlier epochs have left in it.

A loader shuffles and seeds its workers from the global generator, which is seeded at the top of each epoch.
Persistent workers and a generator of its own would carry state past that.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader

from onward import seeds

_SEED_BYTES = 8  # with which a generator's state begins


@contextmanager
def fresh_loaders(
    seed: int, epoch: int, tracked: Collection[Any], applies: Callable[[], bool]
) -> Iterator[None]:
    """Start each pass over a loader afresh. The loader may be built anywhere, so its class is patched."""
    loaders: Any = DataLoader
    begin, passes = loaders.__iter__, count()

    def begin_afresh(loader: Any) -> Any:
        if applies():
            loader._iterator = None  # which ends its persistent workers
            number = next(passes)
            for generator in _generators(loader):
                if not any(generator is each for each in tracked):
                    _reseed(generator, (seed, "loader", epoch, number, generator.initial_seed()))
        return begin(loader)

    loaders.__iter__ = begin_afresh
    try:
        yield
    finally:
        if loaders.__iter__ is begin_afresh:
            loaders.__iter__ = begin


def _generators(loader: Any) -> Iterator[torch.Generator]:
    batches = getattr(loader, "batch_sampler", None)
    holders = (loader, getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None))
    found = (getattr(holder, "generator", None) for holder in holders)
    return (each for each in found if isinstance(each, torch.Generator) and each.device.type == "cpu")


def _reseed(generator: torch.Generator, key: tuple[int | str, ...]) -> None:
    """Its `initial_seed()` stays the user's, so that it goes on counting."""
    state = torch.Generator().manual_seed(int.from_bytes(seeds.entropy(key, 7))).get_state()
    state[:_SEED_BYTES] = generator.get_state()[:_SEED_BYTES]
    generator.set_state(state)
