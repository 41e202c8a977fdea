"""Generators that a data set or collate holds are seeded for each piece of work, and need no state."""

import json
import multiprocessing
import random
import runpy
import sys
import time
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import internals
import onward
from commands import cli
from onward.data.own_generators import OwnGenerators
from processes import call, die
from runs import assert_same_run, checkpoint, manifest, metrics, signed, starts

IN_THE_MODULE = np.random.default_rng()


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator, dtype=torch.float64).item()
    return generator.gauss() if isinstance(generator, random.Random) else generator.normal()


class Drawing:
    def __init__(self, *draws, size=8):
        self.draws, self.size = list(draws), size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return [each() for each in self.draws]


class Slotted:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = random.Random()

    def __call__(self):
        return draw(self.generator)


def of_every_kind():
    """None is seeded, so they agree between two starts only if Onward seeds them."""

    class OfTheClass:
        generator = np.random.RandomState()

        def __call__(self):
            return draw(self.generator)

    enclosed, of_torch = np.random.Generator(np.random.Philox()), torch.Generator()
    of_torch.seed()
    return [
        partial(draw, of_torch),
        partial(draw, generator=np.random.RandomState(np.random.PCG64())),
        lambda: draw(enclosed),
        lambda default=random.Random(): draw(default),  # noqa: B008
        lambda: draw(IN_THE_MODULE),
        np.random.default_rng().random,
        random.Random().random,
        Slotted(),
        OfTheClass(),
        partial(draw, np.random.mtrand._rand),  # as scikit-learn gives for random_state=None
    ]


def train(folder, data, kill_at=None, steps=10, tracked=None, **options):
    generator = np.random.default_rng()

    def collate(rows):
        return [*np.ravel(rows).tolist(), draw(generator)]

    with onward.Run(folder, seed=0, save_every=3, **tracked or {}) as run:
        for step in run.steps(data(), 4, slices=2, steps=steps, collate=collate, **options):
            run.log(drawn=[number for batch in step for number in batch])
            if run.step == kill_at:
                internals.settle(run)
                die()
    return [number for row in metrics(folder) for number in row["drawn"]]


def nested():
    parts = [Subset(Drawing(*of_every_kind()), [1, 3, 5]), Drawing(*of_every_kind())]
    return onward.mix([ConcatDataset(parts), Drawing(*of_every_kind())], [1, 1], size=16)


def test_a_kill_and_workers_change_nothing_and_no_draw_repeats():
    drawn = train("whole", nested)
    call(train, "killed", nested, kill_at=4).killed()
    call(train, "killed", nested, workers=2).ok()

    assert_same_run("whole", "killed")
    assert starts("killed") == [0, 3]
    assert len(set(drawn)) == len(drawn) == 10 * (4 * 10 + 2)


@pytest.mark.slow
def test_spawned_workers_draw_the_same_also_from_a_package_that_they_import_afresh():
    Path("noises").mkdir()
    Path("noises/__init__.py").write_text(
        "import random\nown = random.Random()\ndef f(): return own.random()"
    )

    def both():
        sys.path.insert(0, str(Path.cwd()))
        multiprocessing.set_start_method("spawn", force=True)

        def data():
            return Drawing(*of_every_kind(), import_module("noises").f)

        return train("alone", data, steps=3), train("spawned", data, steps=3, workers=1)

    alone, spawned = call(both).ok().value

    assert alone == spawned


@pytest.mark.parametrize(("folder", "is_seeded"), [("my-packages", True), ("other/site-packages", False)])
def test_a_modules_generator_is_seeded_only_in_the_users_own_files(folder, is_seeded):
    Path(folder).mkdir(parents=True)
    (file := Path(folder, "noise.py").resolve()).write_text(
        "import random\nown = random.Random()\ndef f(): return own.random()"
    )

    first, second = (train(run, lambda: Drawing(runpy.run_path(str(file))["f"]), steps=1) for run in "ab")

    assert (first == second) is is_seeded


@pytest.mark.slow
def test_albumentations_resumes_exactly():
    def augmented():
        import albumentations as A

        noises = A.OneOf([A.GaussNoise(), A.RandomBrightnessContrast()], p=1)
        compose = A.Compose([A.RandomCrop(2, 2), noises], seed=1)
        image = np.random.RandomState(0).rand(6, 6, 3).astype(np.float32)
        return Drawing(lambda: compose(image=image)["image"].sum().item())

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
        pytest.importorskip("albumentations")
        drawn = train("whole", augmented)
        call(train, "killed", augmented, kill_at=4, workers=1).killed()

    assert train("killed", augmented) == drawn
    assert len(set(drawn)) > 50


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random, None])
def test_loading_leaves_a_generator_to_the_loop_as_it_was(make):
    make = make or torch.Generator().manual_seed
    generator, in_the_loop = make(1), []
    with onward.Run("run") as run:
        for _ in run.batches(Drawing(partial(draw, generator)), 3, steps=3):
            in_the_loop.append(draw(generator))

    untouched = make(1)
    assert in_the_loop == [draw(untouched) for _ in range(3)]


def test_one_that_is_named_in_the_run_stays_as_it_is():
    named, untouched = np.random.default_rng(1), np.random.default_rng(1)

    drawn = train("run", lambda: Drawing(partial(draw, named)), steps=1, tracked={"noise": named})

    assert drawn[:2] + drawn[3:5] == [draw(untouched) for _ in range(4)]


def test_a_run_that_began_in_format_1_draws_as_its_release_did():
    def data():
        return Drawing(partial(draw, np.random.default_rng(1)))

    train("run", data, steps=1)
    (checkpoint("run", 1) / "manifest.json").write_bytes(signed(manifest("run") | {"seed_origin": None}))

    assert train("run", data, steps=2)[6] == draw(np.random.default_rng(1))


class Stream:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __iter__(self):
        order = self.generator.permutation(14)
        return ([number + draw(self.generator)] for number in order)


def mixed_stream():
    return onward.mix([Stream(), Drawing(random.Random().random)], [3, 1])


@pytest.mark.filterwarnings("ignore:.*read again")
@pytest.mark.parametrize("data", [Stream, mixed_stream])
def test_a_stream_that_is_read_again_may_carry_a_generator_across_epochs(data):
    drawn = train("whole", data)
    call(train, "killed", data, kill_at=7).killed()

    assert train("killed", data) == drawn
    assert starts("killed") == [0, 6]
    assert len(set(drawn)) == len(drawn)


def test_a_stream_with_a_state_keeps_its_generator_to_itself():
    class Stateful(Stream):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    assert OwnGenerators([Stateful()], ())._found == []
    assert len(OwnGenerators([Stream()], ())._found) == 1


@dataclass
class Noisy(onward.Task):
    def model(self):
        return torch.nn.Linear(1, 1)

    def data(self, split):
        return Drawing(np.random.default_rng().random)

    def inputs(self, path):
        return self.data("test")

    def collate(self, rows):
        return torch.tensor(rows) + draw(IN_THE_MODULE)

    def initialize(self, model, batch):
        model.bias.fill_(batch.mean())

    def loss(self, model, batch):
        return model(batch).square().mean()

    def predict(self, model, batch):
        return {"input": batch[:, 0]}


@pytest.mark.slow
def test_the_trainer_seeds_them_in_training_validation_and_prediction():
    def trained(folder, workers):
        onward.train(Noisy(), dir=folder, seed=0, epochs=2, batch_size=4, workers=workers)
        Path("input").touch()
        cli("predict", folder, "input", "--out", f"{folder}.jsonl")
        return [json.loads(line) for line in Path(f"{folder}.jsonl").read_text().splitlines()]

    assert trained("a", 0) == trained("b", 1)
    assert_same_run("a", "b")
    assert len(metrics("a", "valid")) == 3


def test_a_million_objects_are_not_walked_and_hide_nothing():
    data = Drawing()
    data.rows = [Drawing(size=number) for number in range(1000)] * 1000
    data.cache = dict.fromkeys(range(10**6), (1, 2))
    data.last = random.Random()

    began = time.process_time()
    found = OwnGenerators([data], ())._found

    assert time.process_time() - began < 0.1
    assert found == [data.last]


def test_the_streams_never_change_between_versions():
    held = [np.random.default_rng(), np.random.RandomState(), random.Random(), torch.Generator()]

    with OwnGenerators([held], ()).seeded(7, "load", 1, 2):
        drawn = [each.random() for each in held[:3]] + [draw(held[3])]

    assert [int(number * 10**6) for number in drawn] == [149610, 343220, 581436, 459506]
