"""Makes the random splits of an unseeded script again, as they were at its first start.

torch seeds itself with a number that can be stored. A `Subset` of this start is traced to the place in this
start's draws where its permutation was drawn, and gets what the first start drew there. So a split that came
from anything else, such as a seed of its own or an edit, is never touched.
"""

import gc
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

_DRAWS_SEARCHED, _DRAWS_AT_ONCE = 2**24, 2**18
_TELLING = 12  # so many of a permutation's first numbers tell where it was drawn
_BEYOND_CHANCE = 6  # fewer may be neighbours in a permutation that they were not taken from
_MOST_SEARCHED = 16


def remake_splits(seed_now: int, first_seed: int) -> int:
    """Give each `Subset` that was drawn under `seed_now` its first indices, and return how many there are."""
    subsets = [(each, _indices(each)) for each in gc.get_referrers(Subset) if _is_shuffled(each)]
    subsets.sort(key=lambda pair: -len(pair[1]))
    beginnings = list({(len(each.dataset), *indices[:_TELLING].tolist()) for each, indices in subsets})
    remade = 0
    for size, place in _places(seed_now, sorted(beginnings)[-_MOST_SEARCHED:]):
        now, first = (_permutation(seed, place, size) for seed in (seed_now, first_seed))
        places, is_taken = np.argsort(now), np.zeros(size, bool)
        for subset, indices in subsets:
            if len(subset.dataset) == size and 0 <= indices[0] < size:
                part = slice(places[indices[0]], places[indices[0]] + len(indices))
                may_be_chance = len(indices) < _BEYOND_CHANCE and is_taken[part].any()
                if np.array_equal(now[part], indices) and not may_be_chance:
                    _assign(subset, first[part])
                    is_taken[part] = True
                    remade += 1
    return remade


def _is_shuffled(value: Any) -> bool:
    if type(value) is not Subset or type(vars(value).get("indices")) not in (list, Tensor, np.ndarray):
        return False
    indices = _indices(value)
    is_sound = indices.ndim == 1 and indices.dtype.kind == "i" and hasattr(value.dataset, "__len__")
    return is_sound and (0 < len(indices) < _TELLING or bool((np.diff(indices) < 0).any()))


def _indices(subset: Any) -> Any:
    return np.array(subset.indices.tolist() if type(subset.indices) is Tensor else subset.indices)


def _assign(subset: Any, indices: Any) -> None:
    """In place, since a sampler may hold them too."""
    is_tensor = type(subset.indices) is Tensor
    subset.indices[:] = torch.from_numpy(indices) if is_tensor else indices.tolist()


def _places(seed: int, beginnings: list[tuple[int, ...]]) -> Iterator[tuple[int, int]]:
    """Yield the size of each permutation that begins as one of these, and the draws made before it."""
    sought = [(size, draws) for size, *first in beginnings if (draws := _draws_behind(size, first))]
    twister, words = _twister(seed), np.zeros(0, np.uint32)
    for done in range(0, _DRAWS_SEARCHED if sought else 0, _DRAWS_AT_ONCE):
        kept = words[1 - _TELLING :]
        words = np.concatenate([kept, twister.random_raw(_DRAWS_AT_ONCE).astype(np.uint32)])
        remainders = {size: words[: 1 - _TELLING] % np.uint32(size) for size, _ in sought}
        for size, draws in sought:
            hits = np.flatnonzero(remainders[size] == draws[0])
            for number in range(1, _TELLING):
                hits = hits[words[hits + number] % np.uint32(size - number) == draws[number]]
            yield from ((size, done - len(kept) + int(hit)) for hit in hits)


def _draws_behind(size: int, first: list[int]) -> list[int] | None:
    """Undo the first swaps of a Fisher-Yates shuffle, which is what `torch.randperm` is."""
    if len(first) < _TELLING or not 2 * _TELLING <= size < 2**32:
        return None
    held: dict[int, int] = {}
    moved_to: dict[int, int] = {}
    draws = []
    for number, value in enumerate(first):
        source, displaced = moved_to.get(value, value), held.get(number, number)
        held[source], moved_to[displaced] = displaced, source
        draws.append(source - number)
    return draws if min(draws) >= 0 else None


def _permutation(seed: int, place: int, size: int) -> Any:
    generator = torch.Generator().manual_seed(seed)
    torch.empty(place, dtype=torch.int32, device="cpu").random_(generator=generator)
    return torch.randperm(size, generator=generator, device="cpu").numpy()


def _twister(seed: int) -> Any:
    """Return one that gives the words of torch's under that seed."""
    twister = np.random.MT19937(0)
    np.random.RandomState(twister).seed(seed % 2**32)
    return twister
