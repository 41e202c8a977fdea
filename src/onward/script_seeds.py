"""Finds the seed for a run that was not given one.

It is whatever the script last seeded the global generators with, by any means, or else 0. Each further run of
the script gets a seed derived from the one before, so that an ensemble's members differ.
"""

import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from onward import seeds, unseeded

# torch starts from 64 random bits, which are this small once in 65,536 starts.
_SMALL_SEED = 2**48
_DRAWS_SEARCHED, _DRAWS_AT_ONCE = 2**23, 2**15


class Unseeded(NamedTuple):
    """What each global generator started from, where the script left that to chance."""

    torch_seed: int | None = None
    numpy_entropy: int | None = None
    random_state: str | None = None
    """Its words, in hexadecimal."""


class ScriptSeed(NamedTuple):
    """A seed for the next run, and where it came from."""

    value: int
    given: int | None = None
    """The number that the script seeded with, which `value` is or descends from."""
    is_binding: bool = False
    """It has just been given to `onward.seed`, so a run that began with another is refused."""
    unseeded: Unseeded = Unseeded()


_next = ScriptSeed(0)
_torch_seed: int | None = None  # as Onward left it


def seed(value: int) -> None:
    """Seed torch, NumPy and `random`, and make `value` the seed of the next run."""
    global _next
    value = seeds.checked_seed(value)
    _next = ScriptSeed(value, value, is_binding=True)
    seeds.set_now(seeds.Moment(0, 0))
    seed_for_script(value, "set-up")


def script_seed() -> ScriptSeed:
    """Return the seed for a run that starts now."""
    return (reseeded() or _next)._replace(unseeded=_left_to_chance())


def start_from(torch_seed: int | None, numpy_entropy: int | None, random_state: str | None) -> None:
    """Put the global generators where they stood at the top of an earlier start of the script."""
    if torch_seed is not None:
        torch.default_generator.manual_seed(torch_seed)
    if numpy_entropy is not None:
        set_bit_generator(np.random.MT19937(numpy_entropy))
    if random_state is not None:
        random.setstate((random.Random.VERSION, struct.unpack("<625I", bytes.fromhex(random_state)), None))
        unseeded.random_state = random.getstate()


def reseeded() -> ScriptSeed | None:
    """Return the seed that follows from the script's own seeding, if it has seeded since Onward last did."""
    number = torch.initial_seed() if _is_torch_seeded() else None
    base = _next if number is None else ScriptSeed(number, number)
    # set_seed(42) seeds all three alike, and then the run's seed is plainly 42.
    states = []
    if (bits := get_bit_generator()).seed_seq is None and isinstance(bits, np.random.MT19937):
        state = _words(bits)
        is_alike = number is not None and _descends(state, _numpy_start(number))
        states += [] if is_alike else [state]
    state = list(random.getstate()[1])
    starts = [*([] if number is None else [random.Random(number).getstate()]), unseeded.random_state]
    is_untouched = tuple(state) == unseeded.random_state[1]  # which spares a long search that must fail
    states += [] if is_untouched or any(_descends(state, start[1]) for start in starts) else [state]
    if states:
        return base._replace(value=_derived(base.value, ascii(states)))
    return None if number is None else base


def pass_on(run_seed: int, script: ScriptSeed) -> None:
    """Record that a run has taken `script`, so that the next run gets another seed."""
    global _next
    _next = ScriptSeed(_derived(run_seed, script.value), script.given)


def seed_for_script(run_seed: int, purpose: str, *numbers: int) -> None:
    """Seed the global generators for the script's own code, which may seed them again."""
    seeds.seed_globals(run_seed, purpose, *numbers)
    note_generators()


def note_generators() -> None:
    """Record the generators' present state as Onward's, so that `reseeded` sees only later seeding."""
    global _torch_seed
    _torch_seed, unseeded.random_state = torch.initial_seed(), random.getstate()
    _renew_numpy_generator()


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Restore the global generators and the thread count afterwards.

    This is for work that seeds, when the caller may be in the middle of a run of its own.
    """
    global _next, _torch_seed
    own, threads = (_next, _torch_seed, unseeded.random_state), torch.get_num_threads()
    python, numpy, bits = random.getstate(), np.random.get_state(legacy=False), _renew_numpy_generator()
    try:
        with seeds.cpu_generators_only(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        _next, _torch_seed, unseeded.random_state = own
        torch.set_num_threads(threads)
        random.setstate(python)
        set_bit_generator(bits)
        np.random.set_state(numpy)


def _left_to_chance() -> Unseeded:
    """Leave out those of NumPy and `random` that have not been drawn from."""
    number, bits = torch.initial_seed(), get_bit_generator()
    is_by_chance = number >= _SMALL_SEED or (_torch_seed is None and not _is_torch_seeded())
    entropy = getattr(bits.seed_seq, "entropy", None) if type(bits) is np.random.MT19937 else None
    is_drawn = (
        type(entropy) is int and entropy >= _SMALL_SEED and _words(bits) != _words(np.random.MT19937(entropy))
    )
    state, start = random.getstate()[1], unseeded.random_state[1]
    is_python_drawn = _torch_seed is None and state != start and _descends(state, start)
    return Unseeded(
        number if is_by_chance else None,
        entropy if is_drawn else None,
        struct.pack("<625I", *start).hex() if is_python_drawn else None,
    )


def _words(bits: Any) -> list[int]:
    twister = bits.state["state"]
    return [*map(int, twister["key"]), twister["pos"]]


def _renew_numpy_generator() -> Any:
    """Swap in an equal one and return the old. A new one has a `seed_seq` until `np.random.seed` runs."""
    old, state = get_bit_generator(), np.random.get_state(legacy=False)
    set_bit_generator(type(old)(0))
    np.random.set_state(state)
    return old


def _is_torch_seeded() -> bool:
    number = torch.initial_seed()
    if _torch_seed is not None:
        return number not in (_torch_seed, seeds.last_torch_seed())
    if torch.cuda.is_initialized():  # torch.manual_seed seeds the GPUs too, or queues that
        return number < _SMALL_SEED or torch.cuda.initial_seed() == number
    return number < _SMALL_SEED or any(torch.cuda._lazy_seed_tracker.get_calls())


def _numpy_start(number: int) -> list[int]:
    _, key, position, *_ = np.random.RandomState(number % 2**32).get_state()
    return [*map(int, key), int(position)]


def _descends(state: Any, start: Any) -> bool:
    """Tell whether a Mersenne Twister gets from `start` to `state` by drawing.

    Each is 624 words and a position.
    """
    first, second = _twister(state).random_raw(2)
    earlier, draws = _twister(start), np.zeros(0, np.uint64)
    for _ in range(_DRAWS_SEARCHED // _DRAWS_AT_ONCE):
        draws = np.concatenate([draws[-1:], earlier.random_raw(_DRAWS_AT_ONCE)])
        if ((draws[:-1] == first) & (draws[1:] == second)).any():
            return True
    return False


def _twister(state: Any) -> Any:
    twister: Any = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": state[:-1], "pos": state[-1]}}
    return twister


def _derived(*key: int | str) -> int:
    return int.from_bytes(seeds.entropy(("next run", *key), 6), "little")
