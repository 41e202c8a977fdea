"""Mixtures keep their proportions, go through each data set whole, and resume exactly."""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
import torch
from torch import nn

import internals
import onward
import toy
from onward import OnwardError
from onward.data import order
from processes import call, die, together
from runs import assert_same_run, metrics, starts


class Indexed:
    """The ids of a data set share their thousands. The fraction is noise."""

    reads = 0

    def __init__(self, first, size):
        self.ids = range(first, first + size)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        Indexed.reads += 1
        return self.ids[index] + random.random() / 2


class Plain:
    def __init__(self, first, size):
        self.rows = Indexed(first, size)

    def __iter__(self):
        return (self.rows[index] for index in torch.randperm(len(self.rows)).tolist())


class Stateful(Plain):
    at = 0

    def __iter__(self):
        while self.at < len(self.rows):
            self.at += 1
            yield self.rows[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


KINDS = {
    "indexed": (Indexed, Indexed),
    "streams": (Stateful, Stateful),
    "both": (Indexed, Stateful),
    "no state": (Plain, Indexed),
}


def mixture(kind, weights=(3, 1), size=None):
    first, second = KINDS[kind]
    return onward.mix([first(0, 7), second(1000, 13)], weights, size)


def train(folder, data, kill_at=None, accept_changes=False, **loading):
    objects, Indexed.reads = toy.parts(), 0
    with onward.Run(folder, save_every=1, threads=1, accept_changes=accept_changes, **objects) as run:
        run.ignore("reads")
        for ids in run.batches(data, 4, **loading):
            if run.step == kill_at:
                internals.settle(run)
                die()
            toy.learn(run, objects, ids.float().sin()[:, None].expand(-1, 3))
            run.log("seen", ids=ids.tolist(), epoch=run.epoch)
    return Indexed.reads


def seen(folder, epoch=None):
    return [int(n) for row in metrics(folder, "seen") if epoch in (None, row["epoch"]) for n in row["ids"]]


def is_even(ids, *datasets):
    """No example has come twice more often than another of its data set."""
    counts = Counter(ids)
    return all(np.ptp([counts[number] for number in dataset]) <= 1 for dataset in datasets)


@pytest.mark.parametrize("kind", KINDS)
def test_each_epoch_has_the_proportions_and_goes_on_through_each_data_set(kind):
    train("run", mixture(kind, size=20), epochs=4)

    so_far = []
    for epoch in range(4):
        so_far += (ids := seen("run", epoch))
        assert Counter(number // 1000 for number in ids) == {0: 15, 1: 5}
        assert is_even(so_far, range(7), range(1000, 1013))


@pytest.mark.parametrize("kind", ["streams", "both", "no state"])
def test_a_mixture_with_a_stream_is_in_proportion_after_every_example(kind):
    ids = [int(number) for number in islice(mixture(kind, (0.7, 0.3)), 100)]

    for count in range(1, 101):
        assert abs(sum(number < 1000 for number in ids[:count]) - 0.7 * count) <= 0.501
        assert is_even(ids[:count], range(7), range(1000, 1013))


def test_a_large_data_set_is_gone_through_whole():
    size = 5000
    both = onward.mix([range(size), Stateful(size, 1)], [1e9, 1])
    indexed = onward.mix([range(size)], [1])

    assert sorted(islice(both, size)) == sorted(indexed.__getitems__(range(size))) == list(range(size))


@pytest.mark.parametrize("other", [Indexed, Stateful])
def test_a_mixture_inside_a_mixture_is_gone_through_whole(other):
    inner = onward.mix([Indexed(0, 8), Indexed(1000, 8)], [1, 1], size=4)
    train("run", onward.mix([inner, other(2000, 8)], [2, 1], size=24), epochs=1)

    assert sorted(seen("run")) == [first + n for first in (0, 1000, 2000) for n in range(8)]


def test_streams_of_nested_mixtures_share_no_random_numbers():
    nested = onward.mix([Plain(0, 1), onward.mix([Plain(0, 1)], [1])], [1, 1])

    assert len(set(islice(nested, 20))) == 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "size"), [("indexed", None), ("streams", None), ("both", 20), ("both", 18), ("no state", None)]
)
def test_a_mixture_resumes_by_seeking(kind, size):
    train("whole", mixture(kind, size=size), steps=12)
    for step in (4, 5, 8):
        call(train, "run", mixture(kind, size=size), step, steps=12).killed()
    outcome = call(train, "run", mixture(kind, size=size), steps=12).ok()

    assert starts("run") == [0, 4, 5, 8]
    assert_same_run("run", "whole")
    # A stream with no state is read past only within its own pass.
    again = 24 % 7 if kind == "no state" else 0
    assert outcome.value == sum(len(row["ids"]) for row in metrics("run", "seen")[8:]) + again
    assert ("3 examples are read again" in outcome.err) == bool(again)


@pytest.mark.slow
def test_a_break_costs_no_reading_and_survives_a_kill():
    def broken_off(folder, kill_at=None):
        data, Indexed.reads = mixture("no state", size=20), 0
        with onward.Run(folder, save_every=1) as run:
            for _ in run.epochs(3):
                for ids in run.batches(data, 4):
                    if run.step == kill_at:
                        internals.settle(run)
                        die()
                    run.log("seen", ids=ids.tolist())
                    if run.step == 1:
                        break
        return Indexed.reads

    assert call(broken_off, "whole").ok().value == 8 + 20 + 20
    call(broken_off, "run", 2).killed()
    call(broken_off, "run").ok()

    assert starts("run") == [0, 2]
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_workers_change_nothing():
    train("alone", mixture("indexed"), epochs=2)
    call(train, "workers", mixture("indexed"), epochs=2, workers=2).ok()

    assert_same_run("workers", "alone")


@pytest.mark.parametrize("kind", ["indexed", "both"])
def test_other_weights_are_refused_and_the_same_ratio_is_not(kind):
    train("run", mixture(kind), steps=2)
    train("run", mixture(kind, np.array([0.3, 0.1])), steps=3)

    with pytest.raises(OnwardError, match=r"0.75:0.25 .*0.5:0.5"):
        train("run", mixture(kind, (1, 1)), steps=4)


@pytest.mark.slow
def test_accepted_weights_hold_from_then_on_and_each_stream_keeps_its_place():
    new = {"steps": 8, "accept_changes": True}
    for folder in ("whole", "run"):
        train(folder, mixture("streams"), steps=4)
    assert train("whole", mixture("streams", (1, 1)), **new) == 16
    call(train, "run", mixture("streams", (1, 1)), 4, **new).killed()
    train("run", mixture("streams", (1, 1)), steps=8)

    assert starts("run") == [0, 4, 4]
    assert_same_run("run", "whole")
    assert seen("run")[16:22] == [5, 1004, 6, 1005, 0, 1006]


@dataclass
class Mixed(onward.Task):
    kind: str = "indexed"

    def model(self):
        return nn.Linear(1, 1)

    def data(self, split):
        return mixture(self.kind) if split == "train" else Indexed(0, 5)

    def loss(self, model, batch):
        return (model(batch.float().sin()[:, None]) - 1).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["indexed", "no state"])
def test_a_task_trains_on_a_mixture_on_any_number_of_processes(kind):
    def train_task(folder, steps):
        intervals = {name: {"every": 3} for name in ("eval", "log")}
        onward.train(Mixed(kind), dir=folder, steps=steps, batch_size=6, slices=2, threads=1, **intervals)

    call(train_task, "whole", 9).ok()
    call(train_task, "run", 3).ok()
    together(2, train_task, "run", 9).ok()

    assert starts("run") == [0, 3]
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_the_order_never_changes_between_versions():
    train("indexed", mixture("indexed", size=8), epochs=2)
    train("both", mixture("both"), steps=4)
    train("large", onward.mix([range(10**6), range(10**7, 2 * 10**7)], [1, 2]), steps=1)

    assert seen("indexed") == [5, 1, 4, 2, 1003, 1005, 3, 6, 1010, 1, 4, 2, 0, 1012, 3, 0]
    assert seen("both") == [4, 3, 1000, 2, 1, 6, 1001, 5, 0, 2, 1002, 3, 1, 4, 1003, 0]
    assert seen("large") == [698424, 18138052, 14494867, 439144]


def test_a_batch_costs_one_shuffle_and_one_fetch_for_each_data_set(monkeypatch):
    class Batched(Indexed):
        def __getitems__(self, indices):
            calls.append("fetch")
            return indices

    calls, shuffle = [], order._feistel
    monkeypatch.setattr(order, "_feistel", lambda *given: calls.append("shuffle") or shuffle(*given))
    onward.mix([Batched(0, 10**6), Batched(0, 10**6)], [1, 1]).__getitems__(range(0, 2 * 10**6, 10**4))
    assert calls == ["shuffle", "fetch"] * 2

    list(islice(onward.mix([range(10**6), Stateful(0, 5)], [9, 1]), 500))
    assert calls[4:] == ["shuffle"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], []), "list of one or more data sets"),
        ((Indexed(0, 2), [1, 1]), "list of one or more data sets"),
        *[
            (([[1], [2]], weights), "positive weight for each of its 2")
            for weights in (None, 2, [1], [1, 0], [1, -1], [1, np.nan], [1, np.inf], "12", {1: 1, 2: 1})
        ],
        (([[1], []], [1, 1]), "Data set 1 of the mixture is empty"),
        (([[1], "rows.txt"], [1, 1]), "Data set 1 of the mixture is the name"),
        (([[1], [2]], [100, 1]), "no room for the smallest weight"),
        (([[1], [2]], [1, 1], 0), "size must be a whole number"),
        (([Plain(0, 2)] * 2, [1, 1]), "same stream twice"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(OnwardError, match=message):
        onward.mix(*arguments)


def test_mixtures_that_cannot_be_trained_on_are_refused():
    with pytest.raises(OnwardError, match="never ends"):
        train("endless", mixture("both"), epochs=1)
    with pytest.raises(OnwardError, match="Plain is empty"):
        train("empty", onward.mix([[1], Plain(0, 0)], [1, 1]), steps=1)
    with pytest.raises(OnwardError, match="does not start again"):
        train("once", onward.mix([[1], (n for n in range(2))], [1, 1]), steps=2)


@pytest.mark.parametrize("extra", [{"lengths": [1] * 4}, {"weights": [1] * 4}, {"epoch_size": 2}], ids=str)
def test_what_goes_by_index_is_refused_on_a_mixture(extra):
    with onward.Run("run") as run, pytest.raises(onward.OnwardError, match="Give mix"):
        run.batches(onward.mix([range(2), range(2)], [1, 1]), 2, epochs=1, **extra)
