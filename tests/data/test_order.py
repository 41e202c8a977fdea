"""The order of the data is a function of the seed, the epoch and the position."""

import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

import onward
from onward import OnwardError
from onward.data.order import Order
from onward.data.plan import Batching, Plan, Position

EPOCHS = 2
SIZES = st.integers(1, 200) | st.integers(4090, 4100) | st.sampled_from([8193, 16384, 16385])
STOPS = st.floats(0, 1, exclude_max=True)


def lengths_of(size):
    return np.arange(size) * 7919 % 31  # some are 0


@st.composite
def choices(draw, weighted=False):
    size = draw(SIZES)
    scale = 1 + size // 400  # keeps the number of steps small
    batch_size = draw(st.integers(1, 40)) * scale
    options = {"batch_size": batch_size, "shuffle": draw(st.booleans())}
    if draw(st.booleans()):
        options["lengths"] = lengths_of(size)
    if "lengths" in options and draw(st.booleans()):
        options["max_tokens"] = draw(st.integers(30, 300)) * scale
        options["batch_size"] = draw(st.sampled_from([None, batch_size]))
    elif batch_size <= size:
        options["drop_last"] = draw(st.booleans())
    if weighted:
        options["weights"] = (np.arange(size) + 1) % 3
    return size, Batching(**options), draw(st.integers(0, 2**64))


def planned(size, batching, seed=0, start=None, epochs=EPOCHS):
    return list(Plan(range(size), batching, seed).steps(start or Position(), epochs))


def examples(steps, epoch):
    return [index for step in steps if step.position.epoch == epoch for index in step.examples]


@pytest.mark.slow
@given(choices())
def test_each_epoch_holds_every_example_once(choice):
    size, batching, _ = choice
    steps = planned(*choice)

    for epoch in range(EPOCHS):
        seen = examples(steps, epoch)
        assert len(seen) == len(set(seen)) == size - (size % batching.batch_size if batching.drop_last else 0)
        assert set(seen) <= set(range(size))
        assert batching.shuffle or seen == sorted(seen)
        ends = [step.ends_epoch for step in steps if step.position.epoch == epoch]
        assert ends == [False] * (len(ends) - 1) + [True]


@pytest.mark.slow
@given(choices() | choices(weighted=True))
def test_every_batch_keeps_to_its_limits(choice):
    size, batching, _ = choice
    for step in planned(*choice):
        count = len(step.examples)
        assert 1 <= count <= (batching.batch_size or size)
        assert not batching.drop_last or count == batching.batch_size
        assert not batching.max_tokens or count * batching.lengths[step.examples].max() <= batching.max_tokens


@pytest.mark.slow
@given(choices() | choices(weighted=True), STOPS)
def test_the_order_after_a_seek_is_the_undisturbed_order(choice, stop):
    size, batching, seed = choice
    whole = planned(*choice)
    rest = whole[int(stop * len(whole)) :]
    plan = Plan(range(size), batching, seed)

    assert list(plan.steps(rest[0].position, EPOCHS)) == rest
    assert plan.last_step(rest[0].position, EPOCHS, None) == len(whole)
    assert plan.last_step(rest[0].position, EPOCHS, len(whole) - 1) == len(whole) - 1


@pytest.mark.slow
@given(choices(), st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3)), max_size=4), STOPS)
def test_batch_sizes_changed_in_mid_epoch_lose_and_repeat_no_example(choice, changes, stop):
    size, first, seed = choice
    assume(not first.drop_last or first.batch_size + 3 <= size)

    def grown(more):
        limits = {name: getattr(first, name) for name in ("batch_size", "max_tokens")}
        return first._replace(**{name: value + more for name, value in limits.items() if value})

    # The last stretch has the first limits again, from wherever the others have left off.
    done, rest = [], planned(size, first, seed, epochs=1)
    for count, more in [*changes, (1, 0)]:
        if count < len(rest):
            batching = grown(more)
            done, rest = done + rest[:count], planned(size, batching, seed, rest[count].position, 1)
            for skipped in {int(stop * len(rest)), *range(3)} & set(range(len(rest))):
                assert planned(size, batching, seed, rest[skipped].position, 1) == rest[skipped:]

    seen = examples(done + rest, 0)
    assert len(seen) == len(set(seen))
    assert size - len(seen) < (first.batch_size + 3 if first.drop_last else 1)


def test_every_seek_is_exact_after_a_budget_was_changed_and_changed_back():
    first, other = (Batching(max_tokens=budget, lengths=lengths_of(50)) for budget in (90, 40))
    for seed in range(10):
        changed = planned(50, other, seed, planned(50, first, seed)[1].position)
        for turn in range(1, 5):
            back = planned(50, first, seed, changed[turn].position, 1)
            assert all(planned(50, first, seed, step.position, 1) == back[n:] for n, step in enumerate(back))


@pytest.mark.parametrize("lengths", [None, lengths_of(30_000)], ids=["plain", "grouped"])
def test_examples_are_drawn_as_often_as_their_weights_say(lengths):
    shares = np.array([0, 0.1, 0.2, 0, 0.7, 0])
    steps = planned(30_000, Batching(100, weights=np.tile(shares * 50, 5000), lengths=lengths))

    for epoch in range(EPOCHS):
        counts = np.bincount(np.array(examples(steps, epoch)) % 6, minlength=6)
        assert counts.sum() == 30_000
        assert (abs(counts - 30_000 * shares) <= 4 * np.sqrt(30_000 * shares * (1 - shares))).all()
    assert examples(steps, 0) != examples(steps, 1)


@pytest.mark.slow
@pytest.mark.parametrize("size", [5, 4097])
def test_any_example_is_as_likely_at_any_place(size):
    order = Order(size, 0, True, None)
    pairs = np.array([order.take(epoch, 0, 2) for epoch in range(1000)]) * 5 // size
    counts = np.bincount(pairs[:, 0] * 5 + pairs[:, 1], minlength=25)
    possible = counts[~np.eye(5, dtype=bool).ravel()] if size == 5 else counts

    assert ((possible - possible.mean()) ** 2 / possible.mean()).sum() < 52  # chi-squared, p = 0.001


def test_grouping_by_length_saves_padding_and_gives_new_neighbours_each_epoch():
    lengths = lengths_of(5000)
    steps = planned(5000, Batching(16, lengths=lengths))

    assert sum(len(s.examples) * lengths[s.examples].max() for s in steps) < 1.05 * EPOCHS * lengths.sum()
    assert len({frozenset(step.examples) for step in steps}) == len(steps)


def test_a_shuffle_of_a_billion_examples_needs_no_array_of_them():
    plan = Plan(range(10**9), Batching(4), 0)
    tracemalloc.start()
    steps = list(islice(plan.steps(Position(offset=10**9 - 8), None), 4))
    last = plan.last_step(Position(), 3, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert [step.position.epoch for step in steps] == [0, 0, 1, 1]
    assert last == 750_000_000
    assert peak < 2**21


PINNED = {
    "sorted": (10, {}, [[2, 6, 0, 1], [3, 5, 0, 4]]),
    "largest sorted": (4096, {}, [[1941, 3437, 1704, 406], [4049, 2114, 1267, 1141]]),
    "smallest enciphered": (4097, {}, [[419, 3291, 124, 491], [168, 4075, 1335, 1519]]),
    "a billion": (
        10**9,
        {},
        [[640752250, 385058340, 953126561, 525171883], [289453189, 850215691, 660133537, 416629727]],
    ),
    "weights": (10, {"weights": range(10)}, [[6, 5, 9, 7], [8, 4, 7, 7]]),
    "lengths": (1000, {"lengths": lengths_of(1000)}, [[997, 749, 129, 315], [619, 112, 639, 732]]),
    "lengths, drop_last": (
        1001,
        {"lengths": lengths_of(1001), "drop_last": True},
        [[997, 749, 129, 315], [619, 112, 639, 732]],
    ),
    "tokens": (
        1000,
        {"lengths": lengths_of(1000), "max_tokens": 60, "batch_size": None},
        [[548, 455, 444], [329, 577, 484]],
    ),
}


@pytest.mark.parametrize("name", PINNED)
def test_the_order_never_changes_between_versions(name):
    size, options, expected = PINNED[name]
    plan = Plan(range(size), Batching(**{"batch_size": 4} | options), 7)

    assert [next(plan.steps(Position(epoch=epoch), None)).examples for epoch in (0, 1)] == expected


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(4))

    def __len__(self):
        return 4


BAD = [
    ({"batch_size": None}, "size of a batch is missing"),
    *(
        ({"batch_size": value}, "batch_size must be a whole")
        for value in (0, 2.0, True, "2", torch.tensor(2.0))
    ),
    ({"workers": -1}, "workers must be a whole number, 0 or more"),
    ({"batch_size": 5, "drop_last": True}, "drop_last leaves nothing of 4"),
    ({"shuffle": "no"}, "shuffle must be True or False, not 'no'"),
    ({"collate": "pad"}, "collate must be a function"),
    ({"max_tokens": 9}, "needs each example's length"),
    ({"max_tokens": 9, "lengths": [1] * 4, "drop_last": True}, "excludes drop_last"),
    ({"max_tokens": 9, "lengths": [1, 2, 10, 3]}, "Example 2 has length 10"),
    ({"lengths": [1, 2]}, r"lengths has shape \(2,\)"),
    ({"lengths": [1, 2, float("nan"), 3]}, r"lengths\[2\] is nan"),
    ({"lengths": [1, 2.5, 2, 3]}, r"lengths\[1\] is 2.5"),
    ({"lengths": len}, "lengths must be"),
    ({"lengths": [[1], [1, 2], [], [3]]}, "lengths must be"),
    ({"weights": list("abcd")}, "weights must be"),
    ({"weights": [1, -1, 1, 1]}, r"weights\[1\] is -1"),
    ({"weights": [0] * 4}, "All weights are 0"),
    ({"weights": [1e308] * 4}, "weights add up to infinity"),
    ({"dataset": []}, "is empty"),
    ({"dataset": {1, 2}}, "must have a length and an index"),
    ({"dataset": Stream(), "weights": [1] * 4}, "stream gives its examples in its own order"),
    ({"dataset": DataLoader([1])}, "batch_size has no effect with a DataLoader"),
    ({"dataset": "train.csv"}, "Read the file"),
    ({"dataset": {"train": [1], "test": [2]}}, "has the key 'train'"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_argument_is_refused_before_the_loop_starts(arguments, message):
    with onward.Run("run") as run, pytest.raises(OnwardError, match=message):
        run.batches(**{"dataset": range(4), "batch_size": 2, "epochs": 1} | arguments)


@pytest.mark.parametrize("convert", [tuple, np.float32, torch.tensor, lambda v: torch.tensor(v).bfloat16()])
def test_the_same_numbers_in_another_form_are_the_same_run(convert):
    numbers = [3, 1, 2, 1]
    plain = Batching(2, shuffle=True, weights=numbers, lengths=numbers)
    other = Batching(np.int64(2), shuffle=np.True_, weights=convert(numbers), lengths=convert(numbers))

    assert repr(Plan(range(4), other, 0).identity) == repr(Plan(range(4), plain, 0).identity)
    assert planned(4, other) == planned(4, plain)
