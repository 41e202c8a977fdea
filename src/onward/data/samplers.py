"""Draws an epoch's batches of keys from the sampler of a user's `DataLoader`, the same at every start."""

import copy
import operator
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from onward import seeds
from onward.data.own_generators import OwnGenerators, Spared

Keys = list[Any]
# A draw leaves these as they were, and reads nothing that training changes.
_PURE = (BatchSampler, DistributedSampler, RandomSampler, SequentialSampler, SubsetRandomSampler)
_PURE_IN_ACCELERATE = ("BatchSamplerShard", "SeedableRandomSampler")
_LEAST_BLOCK, _MOST_BLOCK = 1024, 2**22  # batches that are drawn at once


class Sampler:
    """Seeds and iterates a loader's batch sampler, or with `batch_size=None`, its sampler."""

    def __init__(self, loader: Any, seed: int, spared: Spared, joins_ranks: bool) -> None:
        """With `joins_ranks`, a `DistributedSampler` gives the batches of all processes together."""
        self.is_batched = loader.batch_sampler is not None
        outermost = loader.batch_sampler if self.is_batched else loader.sampler
        self._sampler = _of_all_ranks(outermost) if joins_ranks else outermost
        self._chain = _chain_of(self._sampler)
        self._seed = seed
        self._generators = OwnGenerators([self._sampler], spared)
        # Accelerate makes up a generator, whose seed may differ at every start.
        made_up = getattr(loader, "synchronized_generator", None)
        held = (getattr(each, "generator", None) for each in self._chain)
        self._users_seeds = [
            each.initial_seed()
            for each, holder in zip(held, self._chain, strict=True)
            if isinstance(each, torch.Generator) and each is not made_up and not _is_accelerates(holder)
        ]
        self.is_pure = all(type(each) in _PURE or _is_accelerates(each) for each in self._chain)
        self.length: int | None = None
        with suppress(TypeError, NotImplementedError):
            self.length = len(self._sampler)
        self.block = min(max(_LEAST_BLOCK, self.length or 0), _MOST_BLOCK) + 1

    @property
    def identity(self) -> dict[str, Any]:
        def setting(name: str) -> Any:
            values = (getattr(each, name, None) for each in self._chain)
            return next((value for value in values if isinstance(value, int)), None)

        kind = type(self._chain[-1]).__name__
        return {"sampler": kind, "batch_size": setting("batch_size"), "drop_last": setting("drop_last")}

    def blocks(self, epoch: int, *salt: int) -> Iterator[list[Keys]]:
        """Yield the whole epoch at once, unless the sampler goes on past its length, as endless ones do."""
        drawing = None
        for number in count():
            key = ("sampler", epoch, number, *salt, *self._users_seeds)
            seeds.seed_globals(self._seed, *key)  # type: ignore[arg-type]
            with self._generators.seeded(self._seed, *key), self._set_to(epoch):  # type: ignore[arg-type]
                drawing = drawing or iter(self._sampler)
                block = [_plain(each) if self.is_batched else [each] for each in islice(drawing, self.block)]
            yield block
            if len(block) < self.block:
                return

    @contextmanager
    def _set_to(self, epoch: int) -> Iterator[None]:
        """Call `set_epoch`, unless the script has. Taking that back lets the next epoch tell again."""
        unset = [each for each in self._chain if hasattr(each, "set_epoch") and not getattr(each, "epoch", 0)]
        for each in unset:
            each.set_epoch(epoch)
        try:
            yield
        finally:
            for each in (each for each in unset if getattr(each, "epoch", 0)):
                each.set_epoch(0)


def _chain_of(sampler: Any) -> list[Any]:
    """List a sampler and those inside it, the outermost first."""
    chain = [sampler]
    for _ in range(8):
        inside = (getattr(chain[-1], name, None) for name in ("batch_sampler", "sampler"))
        chain += [each for each in inside if hasattr(each, "__iter__")][:1]
    return chain


def _of_all_ranks(batches: Any) -> Any:
    """Undo a `DistributedSampler`'s split, and with it the padding that depends on the number of ranks."""
    if (type(batches), type(getattr(batches, "sampler", None))) != (BatchSampler, DistributedSampler):
        return batches
    whole: Any = copy.copy(batches.sampler)
    size = batches.batch_size * whole.num_replicas
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(whole.dataset)
    return BatchSampler(whole, size, batches.drop_last)


def _is_accelerates(sampler: Any) -> bool:
    return (
        type(sampler).__module__.startswith("accelerate.") and type(sampler).__name__ in _PURE_IN_ACCELERATE
    )


def _plain(keys: Any) -> Keys:
    """Give whole numbers as Python's, as a checkpoint gives them back."""
    keys = keys.tolist() if hasattr(keys, "tolist") else list(keys)
    with suppress(TypeError):
        return list(map(operator.index, keys))
    return keys  # type: ignore[no-any-return]
