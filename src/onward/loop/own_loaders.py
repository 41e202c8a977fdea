"""Makes an epoch over the user's own `DataLoader` depend on nothing that earlier epochs have left in it.

A loader shuffles and seeds its workers from the global generator, which is seeded at the top of each epoch.
Persistent workers and a generator of its own would carry state past that.
"""

import gc
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from onward import seeds

# Seeding a generator overwrites the seed that the user gave it.
_first_seeds: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


class OwnLoaders:
    def __init__(self, tracked: Collection[Any]) -> None:
        self._tracked = {id(each) for each in tracked}
        self._loaders = weakref.WeakSet(
            each for each in gc.get_objects() if issubclass(type(each), DataLoader)
        )
        for loader in self._loaders:
            _first_seeds.setdefault(loader, [generator.initial_seed() for generator in _generators(loader)])

    def reset(self, seed: int, epoch: int) -> None:
        for loader in self._loaders:
            loader._iterator = None  # which ends its persistent workers
            for generator, first in zip(_generators(loader), _first_seeds[loader], strict=False):
                if id(generator) not in self._tracked:
                    generator.manual_seed(int.from_bytes(seeds.entropy((seed, "loader", epoch, first), 7)))


def _generators(loader: Any) -> Iterator[torch.Generator]:
    holders = (loader, loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    found = (getattr(holder, "generator", None) for holder in holders)
    return (generator for generator in found if isinstance(generator, torch.Generator))
