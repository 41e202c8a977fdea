"""Derives random generators from a key, so that no state is carried from one piece of work to the next.

How a key becomes a generator's state is part of the run folder's format: tests pin it.
"""

import hashlib
import operator
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from onward.errors import OnwardError

# torch's CPU generator keeps only 32 bits of a seed, so a million steps would hold about a hundred
# pairs with the same noise. Its Mersenne Twister is therefore filled whole. The state's layout, in
# 64-bit words: the seed, two words of counters, the twister's 624 words, then cached normals.
_TWISTER_WORDS = 624
_TWISTER_BYTES = 4 * (_TWISTER_WORDS + 1)
_BLANK_STATE = torch.Generator().manual_seed(0).get_state().numpy().view(np.uint64)
_GLOBAL_STATE = _BLANK_STATE.copy()
_GLOBAL_STATE_BYTES = torch.from_numpy(_GLOBAL_STATE.view(np.uint8))


class Moment(NamedTuple):
    """The step and epoch that code is working for, both counted from 0."""

    step: int
    epoch: int


_seed = 0
_moment = Moment(0, 0)
_ACCELERATOR: Any


def now() -> Moment:
    """Return the current step and epoch. While a batch is loaded ahead of time, they are that batch's."""
    return _moment


def generator(*key: int | str) -> torch.Generator:
    """Return a CPU generator that depends only on the run's seed and on `key`."""
    try:
        parts = tuple(str(part) if isinstance(part, str) else operator.index(part) for part in key)
    except TypeError:
        raise OnwardError(f"A generator's key must be whole numbers and text, not {key!r}.") from None
    keyed, state = torch.Generator(), _BLANK_STATE.copy()
    _fill(state, entropy((_seed, "user", *parts), _TWISTER_BYTES))
    keyed.set_state(torch.from_numpy(state.view(np.uint8)))
    return keyed


def fill_generator(generator: torch.Generator, key: tuple[int | str, ...]) -> None:
    """Seed a CPU generator from `key`. Its `initial_seed()` stays, since code may derive seeds from that."""
    state = _BLANK_STATE.copy()
    _fill(state, entropy(key, _TWISTER_BYTES))
    state[0] = generator.initial_seed()
    generator.set_state(torch.from_numpy(state.view(np.uint8)))


def checked_seed(value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise OnwardError(f"The seed must be a whole number, not {value!r}.") from None


def last_torch_seed() -> int:
    """Return what `torch.initial_seed()` gives after the latest `seed_globals`."""
    return int(_GLOBAL_STATE[0])


def current_seed() -> int:
    return _seed


def set_now(moment: Moment) -> None:
    global _moment
    _moment = moment


def entropy(key: tuple[int | str, ...], size: int) -> bytes:
    return hashlib.shake_128(ascii(key).encode()).digest(size)


def seed_globals(run_seed: int, purpose: str, *numbers: int) -> None:
    """Seed torch, NumPy and `random` for one piece of work, each with a stream of its own."""
    global _seed
    _seed = run_seed
    # What `entropy` gives for (run_seed, library, purpose, *numbers), spelt once: this runs in every step.
    key = ascii((run_seed, "%b", purpose, *numbers)).encode()
    _fill(_GLOBAL_STATE, hashlib.shake_128(key % b"torch").digest(_TWISTER_BYTES))
    torch.default_generator.set_state(_GLOBAL_STATE_BYTES)
    np.random.seed(np.frombuffer(hashlib.shake_128(key % b"numpy").digest(16), "<u4"))
    random.seed(int.from_bytes(hashlib.shake_128(key % b"random").digest(16), "little"))
    if _ACCELERATOR is not None and torch.utils.data.get_worker_info() is None:
        # All devices, since a model may be on one that is not the current one.
        seed_all = getattr(_ACCELERATOR, "manual_seed_all", _ACCELERATOR.manual_seed)
        seed_all(int.from_bytes(hashlib.shake_128(key % b"device").digest(8), "little"))


@contextmanager
def cpu_generators_only() -> Iterator[None]:
    """Keep `seed_globals` off the accelerator, and restore the run's seed, step and epoch afterwards."""
    global _seed, _moment, _ACCELERATOR
    own, state = (_seed, _moment, _ACCELERATOR), _GLOBAL_STATE.copy()
    _ACCELERATOR = None  # its generator could not be saved without starting the driver
    try:
        yield
    finally:
        _seed, _moment, _ACCELERATOR = own
        _GLOBAL_STATE[:] = state


def _fill(state: Any, random_bytes: bytes) -> None:
    words = np.frombuffer(random_bytes, "<u4")
    state[0] = words[0]
    state[3 : 3 + _TWISTER_WORDS] = words[1:]


# Asking what torch was built for starts no driver, so the process can still fork loader workers.
_built_for = torch.accelerator.current_accelerator()
_ACCELERATOR = torch.get_device_module(_built_for) if _built_for else None
if _ACCELERATOR is not None and not _ACCELERATOR.device_count():
    _ACCELERATOR = None
