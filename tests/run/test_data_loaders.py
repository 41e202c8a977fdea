"""`run.batches` and `run.steps` on a DataLoader as users have it."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from tqdm import tqdm

import onward
from internals import settle
from processes import call, die, rank, together
from runs import assert_same_run, manifest, metrics, starts, tensors

SIZE = 22


class Noisy(Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, key):
        if isinstance(key, list):
            return torch.stack([self[each] for each in key])
        with open(f"reads-{rank()}", "a") as reads:
            print(key, file=reads)
        number = key[0] * key[1] if isinstance(key, tuple) else key
        return torch.tensor([number, random.random() + np.random.rand() + torch.rand(()).item()])


class Rows(IterableDataset):
    def __iter__(self):
        return (torch.tensor([number, random.random()]) for number in range(SIZE))


class Buckets:
    """Shuffles its own list in place and counts its epochs, so it cannot draw an epoch again."""

    def __init__(self):
        self.batches, self.passes = [list(range(at, min(SIZE, at + 4))) for at in range(0, SIZE, 4)], 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.batches)
        return iter(self.batches)


class Scaled:
    """Has no length, keys that are not numbers, and a generator that nobody seeded."""

    def __init__(self):
        self.chance = np.random.default_rng()

    def __iter__(self):
        return ((int(number), 2) for number in self.chance.permutation(SIZE))


class Endless:
    def __len__(self):
        return SIZE

    def __iter__(self):
        while True:
            yield from torch.randperm(SIZE).tolist()


LOADERS = {
    "shuffled": lambda **more: DataLoader(Noisy(), 4, shuffle=True, **more),
    "with a generator": lambda **more: DataLoader(
        Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(5), **more
    ),
    "weighted": lambda **more: DataLoader(
        Noisy(), 4, sampler=WeightedRandomSampler(range(1, SIZE + 1), SIZE), **more
    ),
    "subset": lambda **more: DataLoader(
        Noisy(), 3, sampler=SubsetRandomSampler(torch.arange(2, 21)), drop_last=True, **more
    ),
    "distributed": lambda **more: DataLoader(Noisy(), 4, sampler=DistributedSampler(Noisy(), 1, 0), **more),
    "own batch sampler": lambda **more: DataLoader(Noisy(), batch_sampler=Buckets(), **more),
    "own sampler": lambda **more: DataLoader(Noisy(), 4, sampler=Scaled(), collate_fn=torch.stack, **more),
    "unbatched": lambda **more: DataLoader(
        Noisy(), None, sampler=BatchSampler(RandomSampler(Noisy()), 4, False), **more
    ),
    "stream": lambda **more: DataLoader(Rows(), 4, **more),
}


def parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.2), nn.Linear(2, 1))
    return model, torch.optim.Adam(model.parameters(), 0.01)


def train(folder, kind, is_nested, kill_at=None, **options):
    (model, optimizer), loader = parts(), LOADERS[kind](**options)
    run = onward.Run(folder, model=model, optimizer=optimizer, save_every=4)
    for _ in run.epochs(3) if is_nested else [0]:
        for batch in run.batches(loader) if is_nested else run.batches(loader, epochs=3):
            if run.step == kill_at:
                settle(run)
                die()
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            optimizer.step()
            run.log(loss=loss, first=batch[0, 0])


def examples_by_epoch(loader, before=lambda epoch: None):
    run, seen = onward.Run(f"run-{random.SystemRandom().random()}", seed=0), []
    for epoch in run.epochs(2):
        before(epoch)
        seen.append([int(number) for batch in run.batches(loader) for number in batch[:, 0]])
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_nested"), [(kind, n % 2 == 0) for n, kind in enumerate(LOADERS)])
def test_a_loader_resumes_exactly_with_any_number_of_workers(kind, is_nested):
    call(train, "twin", kind, is_nested).ok()
    call(train, "run", kind, is_nested, kill_at=10, num_workers=2, persistent_workers=True).killed()
    assert "verified" in call(train, "run", kind, is_nested, kill_at=13, pin_memory=True).killed().err
    call(train, "run", kind, is_nested, num_workers=1).ok()

    assert starts("run") == [0, 8, 12]
    assert_same_run("run", "twin")
    firsts = [row["first"] for row in metrics("run")]
    assert len(firsts) == 18
    assert kind == "stream" or firsts[:6] != firsts[6:12]


def test_a_resume_reads_no_example_that_it_skips(tmp_path):
    call(train, "run", "shuffled", True, kill_at=17).killed()
    (tmp_path / "reads-0").unlink()
    call(train, "run", "shuffled", True).ok()

    assert len((tmp_path / "reads-0").read_text().split()) == 4 + 2


def test_a_distributed_sampler_gives_torchs_order_with_or_without_set_epoch():
    sampler, expected = DistributedSampler(Noisy(), 2, 1), []
    for epoch in (0, 1, 7, 8):
        sampler.set_epoch(epoch)
        expected.append(list(sampler))
    sampler.set_epoch(0)
    loader = DataLoader(Noisy(), 4, sampler=sampler)

    assert examples_by_epoch(loader) == expected[:2]
    assert examples_by_epoch(loader, sampler.set_epoch) == expected[:2]
    assert examples_by_epoch(loader, lambda epoch: sampler.set_epoch(epoch + 7)) == expected[2:]


def test_the_seed_of_the_loaders_generator_counts():
    def order(seed):
        generator = torch.Generator().manual_seed(seed)
        return examples_by_epoch(DataLoader(Noisy(), 4, shuffle=True, generator=generator))

    assert order(1) == order(1) != order(2)
    assert sorted(order(1)[1]) == list(range(SIZE))


def test_an_endless_sampler_goes_on_past_its_length():
    def numbers(folder, steps):
        loader = DataLoader(torch.arange(SIZE), 1, sampler=Endless())
        with onward.Run(folder, seed=0) as run:
            return [int(batch) for batch in run.batches(loader, steps=steps)]

    assert numbers("run", 1030) + numbers("run", 1100) == numbers("twin", 1100)


def test_worker_init_fn_sees_the_data_set():
    class Opened(Noisy):
        def __getitem__(self, key):
            return self.offset + key

    def start(number):
        get_worker_info().dataset.offset = 100

    loader = DataLoader(Opened(), 11, num_workers=1, worker_init_fn=start)

    assert [int(batch[0]) for batch in onward.Run("run").batches(loader, epochs=1)] == [100, 111]


def test_the_length_is_the_whole_loops_also_after_a_restart():
    def lengths(stop_at=None):
        seen = []
        with onward.Run("run", save_every=1) as run:
            for _ in (epochs := run.epochs(2)):
                for index, _ in enumerate(bar := tqdm(run.batches(LOADERS["shuffled"]()))):
                    seen.append((len(epochs), bar.total, index))
                    if run.step == stop_at:
                        settle(run)
                        die()
        return seen[-3:], bar.n

    call(lengths, 9).killed()

    assert call(lengths).ok().value == ([(2, 6, 3), (2, 6, 4), (2, 6, 5)], 6)


def test_the_length_may_be_taken_apart_and_the_batches_stand_in_for_the_loader():
    loader, run = LOADERS["shuffled"](), onward.Run("run")
    assert len(run.batches(loader, epochs=2)) == 12
    for _ in run.epochs(2):
        assert len(run.batches(loader)) == 6
        batches = run.batches(loader)
        assert sum(map(len, batches)) == len(batches.dataset)

    assert run.step == 12
    assert "loop_ends" not in manifest("run")["progress"]


@pytest.mark.parametrize(
    ("data", "options", "length"),
    [
        (LOADERS["subset"](), {"epochs": 2}, 12),
        (LOADERS["subset"](), {"epochs": 2, "steps": 7}, 7),
        (LOADERS["subset"](), {"epochs": 2, "accumulate": 4}, 4),
        (LOADERS["stream"](), {"steps": 9}, 9),
        (torch.zeros(10), {"batch_size": 3, "epochs": 3}, 12),
        (torch.zeros(10), {"max_tokens": 8, "lengths": [4] * 10, "epochs": 1}, 5),
        (None, {"steps": 5}, 5),
    ],
)
def test_the_length_is_the_number_of_items(data, options, length):
    batches = onward.Run("run").batches(data, **options)

    assert len(batches) == sum(1 for _ in batches) == length


@pytest.mark.parametrize("loader", [DataLoader(Noisy(), 4), DataLoader(Rows(), 4)])
def test_accumulate_gathers_the_loaders_batches(loader):
    steps = onward.Run("run").batches(loader, epochs=1, accumulate=4)

    assert [[int(batch[0, 0]) for batch in step] for step in steps] == [[0, 4, 8, 12], [16, 20]]


def test_what_would_be_passed_over_is_refused():
    class Prefetching(DataLoader):
        def __iter__(self):
            return (batch + 1 for batch in super().__iter__())

    with pytest.raises(onward.OnwardError, match="Prefetching has an __iter__ of its own"):
        onward.Run("a").batches(Prefetching(Noisy()), epochs=1)
    with pytest.raises(onward.OnwardError, match="batch_size has no effect with a DataLoader"):
        onward.Run("b").batches(DataLoader(Noisy()), 8, epochs=1)
    for wrap in (tqdm, enumerate):
        with pytest.raises(onward.OnwardError, match="Give the loader itself"):
            onward.Run("b").batches(wrap(DataLoader(Noisy())), epochs=1)
    with pytest.raises(onward.OnwardError, match="gives no batch"):
        list(onward.Run("c").batches(DataLoader(Noisy(), 64, drop_last=True), epochs=1))


def train_in_slices(folder, kill_at=None):
    model, optimizer = parts()
    run = onward.Run(folder, model=model, optimizer=optimizer, save_every=2)
    count = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    loader = DataLoader(Noisy(), 6 // count, sampler=DistributedSampler(Noisy(), count, rank()))
    for step in run.steps(loader, slices=3, epochs=3):
        if run.step == kill_at:
            settle(run)
            die()
        for batch in step:
            (loss := model(batch).square().mean()).backward()
            run.log(loss=loss)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.slow
def test_slices_of_a_loader_are_the_same_on_any_number_of_processes():
    call(train_in_slices, "twin").ok()
    together(3, train_in_slices, "run", kill_at=7).killed()
    together(2, train_in_slices, "run").ok()

    assert starts("run") == [0, 6]
    assert_same_run("run", "twin")


def train_in_parallel(folder, kind, kill_at=None):
    model, optimizer = parts()
    run = onward.Run(folder, model=model, optimizer=optimizer, save_every=2)
    wrapped, seen = nn.parallel.DistributedDataParallel(model), []
    loader = LOADERS[kind]() if kind else DataLoader(Noisy(), 4, sampler=DistributedSampler(Noisy()))
    for batch in run.batches(loader, epochs=2):
        if run.step == kill_at:
            settle(run)
            die()
        optimizer.zero_grad()
        wrapped(batch).square().mean().backward()
        optimizer.step()
        seen += batch[:, 0].int().tolist()
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, "weighted"])
def test_each_process_gets_its_own_loaders_batches(kind):
    first, second = (each.value for each in together(2, train_in_parallel, "twin", kind).ok())
    together(2, train_in_parallel, "run", kind, kill_at=5).killed()
    resumed = together(2, train_in_parallel, "run", kind).ok()

    assert first != second
    assert kind or sorted(first[:11] + second[:11]) == list(range(SIZE))
    assert [each.value for each in resumed] == [first, second]
    assert_same_run("run", "twin")


def train_with_accelerate(folder, kill_at=None):
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=4, cpu=True)
    model, optimizer = parts()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, scheduler = accelerator.prepare(
        model, optimizer, LOADERS["shuffled"](), scheduler
    )
    run = onward.Run(folder, model=model, optimizer=optimizer, save_every=1)
    for _ in run.epochs(3):
        for batch in run.batches(loader):
            if run.step == kill_at:
                settle(run)
                die()
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            run.log(synced=int(accelerator.sync_gradients), lr=scheduler.get_last_lr()[0])


@pytest.mark.slow
@pytest.mark.parametrize(("count", "synced"), [(1, [0, 0, 0, 1, 0, 1]), (2, [0, 0, 1])])
def test_accelerate_prepares_and_accumulates_as_it_does_alone(count, synced, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(count))

    def start(*arguments):
        return call(*arguments) if count == 1 else together(count, *arguments)

    start(train_with_accelerate, "twin").ok()
    start(train_with_accelerate, "run", 7).killed()
    start(train_with_accelerate, "run").ok()

    assert [row["synced"] for row in metrics("run")] == synced * 3
    assert manifest("run")["inexact"] == []
    assert tensors("run") == tensors("twin")
    assert_same_run("run", "twin")
