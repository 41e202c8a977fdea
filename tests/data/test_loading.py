"""A batch has the same bytes whoever loads it and whenever, and only needed examples are read."""

import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

import internals
import onward
from onward import OnwardError
from processes import Process, call, die
from runs import assert_same_run, metrics, starts

LENGTHS = [index * 7 % 11 + 1 for index in range(30)]
BATCHINGS = {
    "shuffled": {"batch_size": 4},
    "in order": {"batch_size": 4, "shuffle": False, "drop_last": True},
    "weighted": {"batch_size": 4, "weights": LENGTHS},
    "by tokens": {"max_tokens": 30, "lengths": LENGTHS},
}


class Watched:
    """Notes each read in a file, so that workers' reads count too."""

    def __init__(self, size=30):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        with open("reads", "a") as file:
            print(onward.now().epoch, index, file=file)
        return index


def reads():
    lines = Path("reads").read_text().split("\n")[:-1] if Path("reads").exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def die_at(run, step):
    if run.step == step:
        internals.wait_for_save(run)
        die()


def train(folder, kill_at=None, accept=False, dataset=None, **options):
    with onward.Run(folder, save_every=1 if kill_at else "1h", accept_changes=accept) as run:
        for batch in run.batches(dataset or Watched(), **{"epochs": 3} | options):
            die_at(run, kill_at)
            run.log("seen", epoch=run.epoch, ids=batch.tolist())


def seen(folder, after=0):
    return [(row["epoch"], index) for row in metrics(folder, "seen")[after:] for index in row["ids"]]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "workers"), [*((name, 0) for name in BATCHINGS), ("shuffled", 2)])
def test_a_resume_reads_no_skipped_example(name, workers):
    train("whole", **BATCHINGS[name])
    call(train, "killed", 10, **BATCHINGS[name]).killed()
    Path("reads").unlink()
    call(train, "killed", workers=workers, **BATCHINGS[name]).ok()

    assert starts("killed") == [0, 10]
    assert sorted(reads()) == sorted(seen("whole", after=10))
    assert_same_run("killed", "whole")


@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["plain", "grouped"])
def test_a_new_batch_size_goes_on_from_the_same_place(lengths):
    train("run", batch_size=4, lengths=lengths, steps=3)
    with pytest.raises(OnwardError, match=r"batch_size +4 +7"):
        train("run", batch_size=7, lengths=lengths)
    train("run", batch_size=7, lengths=lengths, steps=4, accept=True)
    train("run", batch_size=7, lengths=lengths)

    assert len(metrics("run")[3]["ids"]) == 7
    assert sorted(seen("run")) == [(epoch, index) for epoch in range(3) for index in range(30)]


def test_data_is_known_by_its_fingerprint_or_else_its_length():
    def known_as(fingerprint, size=30):
        dataset = Watched(size)
        dataset.fingerprint = fingerprint
        return dataset

    train("sized", batch_size=8, steps=1)
    train("marked", dataset=known_as("abc"), batch_size=8, steps=1)
    train("marked", dataset=known_as(lambda: "abc"), batch_size=8, steps=2)

    with pytest.raises(OnwardError, match=r"data +30 examples +31 examples"):
        train("sized", dataset=Watched(31), batch_size=8)
    with pytest.raises(OnwardError, match=r"data +abc +abd"):
        train("marked", dataset=known_as("abd"), batch_size=8)


def test_workers_load_the_next_epoch_before_this_one_ends():
    def wait_in_the_last_step():
        run = onward.Run("run")
        for _ in run.batches(Watched(8), 4, epochs=2, workers=2):
            if run.step == 1:
                time.sleep(600)

    Process(wait_in_the_last_step).wait_until(lambda: len(reads()) == 16)

    assert sorted(reads()) == [(epoch, index) for epoch in range(2) for index in range(8)]


class Noisy:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        mean = torch.randn(100_000).mean()  # large enough to be split among threads
        keyed = torch.rand((), generator=onward.generator("mask", index, onward.now().epoch))
        return mean, keyed, np.random.rand(), random.random(), onward.now().step


def test_workers_and_threads_change_no_byte_of_a_batch():
    def load(workers):
        def collate(rows):
            return repr([column.tolist() for column in default_collate(rows)]) + repr(torch.rand(1).item())

        run = onward.Run(str(workers), seed=3, threads=2)
        steps = run.steps(Noisy(), 4, slices=2, epochs=2, workers=workers, collate=collate)
        return [(batch, torch.get_num_threads(), torch.rand(1).item()) for step in steps for batch in step]

    alone, helped = (call(load, workers).ok().value for workers in (0, 2))

    assert alone == helped
    assert len(set(alone)) == 8
    assert {threads for _, threads, _ in alone} == {2}


class Masked:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + 100 * (onward.now().epoch >= 2)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("loop", ["flat", "nested"])
def test_data_that_changes_at_some_epoch_comes_at_the_same_step_after_kills(loop, workers):
    def staged(folder, kill_at, workers):
        run = onward.Run(folder, save_every=1)

        def go_through(dataset, **length):
            for batch in run.batches(dataset, 4, workers=workers, **length):
                die_at(run, kill_at)
                run.log("seen", ids=batch.tolist())

        if loop == "flat":
            return go_through(Masked(), epochs=3)
        for epoch in run.epochs(3):
            go_through(range(100, 112) if epoch >= 2 else range(8))

    call(staged, "whole", None, 0).ok()
    for step in (3, 4, 5):
        call(staged, "killed", step, workers).killed()
    call(staged, "killed", None, workers).ok()

    assert next(row["step"] for row in metrics("killed") if min(row["ids"]) >= 100) == 5
    assert starts("killed") == [0, 3, 4, 5]
    assert_same_run("killed", "whole")


class Bulk(Watched):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


IMAGES = torch.arange(480.0).reshape(10, 3, 4, 4).to(memory_format=torch.channels_last)
TENSORS = TensorDataset(IMAGES, torch.arange(10))
SHORT_CUTS = {
    "tensors": TENSORS,
    "subset of a subset": Subset(Subset(TENSORS, np.arange(9, 1, -1)), torch.tensor([5, 0, -1, 2])),
    "bulk": Subset(Bulk(), [3, 1, 2]),
}


@pytest.mark.parametrize("name", SHORT_CUTS)
def test_a_short_cut_gives_the_batch_that_reading_row_by_row_would(name):
    dataset = SHORT_CUTS[name]
    with onward.Run("run") as run:
        (batch,) = run.batches(dataset, 16, epochs=1, shuffle=False)
    expected = default_collate([dataset[index] for index in range(len(dataset))])

    assert type(batch) is type(expected)
    assert [(t.dtype, t.stride(), t.tolist()) for t in batch] == [
        (t.dtype, t.stride(), t.tolist()) for t in expected
    ]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failure_in_the_data_set_is_reported_at_its_own_step(workers):
    class Broken(Watched):
        def __getitem__(self, index):
            return 1 // (index - 9)

    outcome = call(train, "run", 99, dataset=Broken(), batch_size=4, shuffle=False, workers=workers)

    assert outcome.status == 1
    assert "ZeroDivisionError" in outcome.err
    assert len(metrics("run")) == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_a_refusal_by_the_data_set_is_one_clean_message(workers):
    def collate(rows):
        raise OnwardError("Row 3 has no label.")

    outcome = call(train, "run", batch_size=4, collate=collate, workers=workers)

    assert outcome.refused().endswith("Row 3 has no label.\n")
