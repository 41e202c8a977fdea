"""Other data of the same length is refused, and the same data never is."""

import random
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import internals
import onward
import toy
from onward.checkpoint.identity import DATA_CONTENTS, may_be_same_contents
from onward.data.contents import digest_of
from processes import call, die
from runs import assert_same_run, checkpoint, contents, events, manifest, metrics, signed, starts


def floats(seed, *shape):
    return torch.randn(shape or (50, 3), generator=torch.Generator().manual_seed(seed))


def labels(seed, size=50):
    return np.random.RandomState(seed).randint(9, size=size)


def table(seed):
    datasets = pytest.importorskip("datasets")
    rows = [{"ids": [int(n)] * 40, "text": str(n), "more": {"x": n / 3, "raw": b"a"}} for n in labels(seed)]
    return datasets.Dataset.from_list(rows)


class Opaque:
    def __init__(self):
        self.made_at, self.cache = time.time_ns(), torch.rand(50)

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return index


KINDS = {
    "tensor": floats,
    "large tensor": lambda seed: floats(seed, 3000, 300),
    "bfloat16": lambda seed: floats(seed).bfloat16(),
    "array": labels,
    "array of text": lambda seed: labels(seed).astype(str),
    "labels beside inputs": lambda seed: TensorDataset(floats(0), torch.tensor(labels(seed))),
    "small targets beside large inputs": lambda seed: TensorDataset(floats(0) * 1e6, floats(seed) / 10),
    "pairs": lambda seed: list(zip(floats(0), labels(seed), strict=True)),
    "records": lambda seed: [{"text": "and/or so", "score": x} for x in floats(seed, 50).tolist()],
    "files": lambda seed: [Path(f"/data/{number}.png") for number in labels(seed)],
    "subset": lambda seed: Subset(Opaque(), labels(seed).tolist()),
    "concatenation": lambda seed: ConcatDataset([Opaque(), floats(seed)]),
    "mixture": lambda seed: onward.mix([range(9), floats(seed)], [1, 1]),
    "hugging face": table,
    "hugging face, shuffled": lambda seed: table(0).shuffle(seed=seed),
    "arrow": lambda seed: table(seed).data.table,
}


def is_taken_for(a, b):
    assert digest_of(a) and digest_of(b)
    return may_be_same_contents(digest_of(a), digest_of(b))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_known_by_its_contents(kind):
    make = KINDS[kind]

    assert digest_of(make(0)) == digest_of(make(0))
    assert not any(is_taken_for(make(0), make(seed)) for seed in range(1, 6))


def test_so_are_the_order_the_scale_and_one_label():
    rows, edited = floats(0), labels(0, 50_000)
    edited[31_234] += 1

    assert not any(is_taken_for(rows, other) for other in (rows.flip(0), rows * 2, rows + 0.2))
    assert not is_taken_for(labels(0, 50_000), edited)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_last_bit_of_every_float_may_differ(dtype):
    for seed in range(100):
        rows = (floats(seed, 1 + seed**2, 2) * 10.0 ** (seed % 7 - 3) + seed % 3).to(dtype)
        rounded = torch.nextafter(rows, (floats(seed + 1, *rows.shape) * 1e9).to(dtype))

        assert is_taken_for(TensorDataset(rows, rows), TensorDataset(rounded, rounded))
        assert is_taken_for(list(rows[:50]), list(rounded[:50]))


def test_what_is_no_part_of_the_data_may_differ():
    rows, names = floats(0, 900, 300), [f"{number}.png" for number in range(50)]
    holed = rows.where(rows < 2, torch.nan).where(rows > -2, torch.inf)
    pairs = [
        (rows, rows.T.contiguous().T),
        (rows, rows.numpy()),
        (holed, holed * (1 + 1e-6)),
        (torch.zeros(9), floats(0, 9) * 1e-8),
        ([f"/scratch/job 1/{name}" for name in names], [Path("my data", name) for name in names]),
        ([f"/a/{name}" for name in names], names),
        ([f"s3://a/{name}?signed=1/2" for name in names], [f"s3://b/{name}?signed=3" for name in names]),
        ([{"root": "/scratch/1", "label": 1}], [{"label": 1, "root": "/scratch/2"}]),
        ([(Opaque(), 1)], [(Opaque(), 1)]),
        (table(0), table(0).with_transform(lambda _: 1 / 0)),
        (table(0).select([3, 1]), table(0).select([3, 1]).flatten_indices()),
    ]

    assert [number for number, pair in enumerate(pairs) if not is_taken_for(*pair)] == []


def test_nothing_is_said_of_what_cannot_be_judged():
    class Named(list):
        fingerprint = "mine"

    written = np.memmap("rows", np.float32, "w+", shape=(9,))
    odd = [floats(0).to_sparse(), torch.empty(9, device="meta"), np.zeros(9, "datetime64[s]")]

    assert {digest_of(each) for each in (Opaque(), [Opaque()], Named([1]), written, iter([1]), *odd)} == {
        None
    }


def test_a_million_examples_take_milliseconds():
    records = [{"ids": [number] * 200, "image": floats(0, 3, 32, 32), "text": "a"} for number in range(1000)]
    huge = torch.zeros(1).expand(10**6, 10**4)

    for data in (records * 1000, Subset(huge, list(range(10**6))), ConcatDataset([records] * 1000)):
        began = time.process_time()
        assert digest_of(data)
        assert time.process_time() - began < 0.1


def test_the_digests_never_change_between_versions():
    data = ConcatDataset([[(n, f"/a/{n}.png", n / 7) for n in range(9000)], np.arange(10**6) % 11 / 2])

    assert may_be_same_contents(digest_of(data), "4df96217beb9e0f0 -0.099 -0.498 -0.066 0.481 16.008")


def test_other_data_is_refused_with_nothing_written_and_the_same_goes_on_exactly():
    def stored():
        return {path: data for path, data in contents("run").items() if not path.name.startswith(".")}

    toy.train("whole")
    call(toy.train, "run", kill_at=8).killed()
    before = stored()

    with pytest.raises(onward.OnwardError, match=r"(?s)from step 6.*data contents"):
        toy.train("run", data=toy.rows().flip(0))
    assert stored() == before

    toy.train("run")
    assert_same_run("whole", "run")


def test_an_accepted_change_is_recorded_and_holds_from_then_on():
    toy.train("run", 3)
    toy.train("run", 6, data=floats(0, 20, 3), accept_changes=True)
    toy.train("run", 9, data=floats(0, 20, 3))

    assert [list(event["changes"]) for event in events("run", "change")] == [[DATA_CONTENTS]]
    with pytest.raises(onward.OnwardError, match="data contents"):
        toy.train("run")


def test_a_run_that_began_in_format_1_is_known_by_its_length_for_good():
    toy.train("run", 3)
    fields = manifest("run") | {"seed_origin": None}
    del fields["identity"][DATA_CONTENTS]
    (checkpoint("run", 3) / "manifest.json").write_bytes(signed(fields))

    toy.train("run", 6, data=floats(0, 20, 3))
    toy.train("run", 9, data=floats(1, 20, 3))

    assert starts("run") == [0, 3, 6]


def by_epochs(folder, way, kills=()):
    onward.seed(0)
    rows = torch.rand(12)
    with onward.Run(folder, save_every=2, rows=rows) as run:
        for epoch in run.epochs(3):
            if way == "changed at the top":
                rows += 1
            data = torch.rand(12) if way == "new in each epoch" else rows
            for batch in run.batches(data, 3):
                run.log(total=batch.sum())
                if way == "changed in the step" or (way == "changed later" and epoch):
                    rows *= 2
                if run.step in kills:
                    internals.settle(run)
                    die()


@pytest.mark.parametrize(
    "way", ["changed at the top", "changed in the step", "changed later", "new in each epoch"]
)
def test_data_that_the_loop_changes_is_not_refused(way):
    by_epochs("whole", way)
    call(by_epochs, "run", way, [3]).killed()
    call(by_epochs, "run", way, [7]).killed()
    by_epochs("run", way)

    assert starts("run") == [0, 2, 6]
    assert_same_run("whole", "run")


def test_nor_is_a_list_that_is_shuffled_in_place_or_the_data_of_a_further_epoch():
    def train(folder, epochs, data):
        with onward.Run(folder, seed=0) as run:
            for epoch in run.epochs(epochs):
                list(run.batches(data(epoch), 4))

    for epochs in (1, 2, 3):
        rows = list(range(12))
        train("shuffled", epochs, lambda _, rows=rows: random.shuffle(rows) or rows)
        train("further", epochs, lambda epoch: floats(epoch, 12))

    assert starts("shuffled") == starts("further") == [0, 3, 6]


@dataclass
class Plain(onward.Task):
    editions: dict[str, int] = field(default_factory=dict, metadata={"operational": True})

    def model(self):
        return torch.nn.Linear(3, 1)

    def data(self, split):
        edition = self.editions.get(split, 0)
        return None if split == "test" else floats(edition) * (1 + 9 * edition)

    def loss(self, model, batch):
        return model(batch).square().mean()


def test_the_trainer_knows_both_splits_and_forgets_records_on_other_data():
    def train(epochs, accept_changes=False, **editions):
        settings = {"epochs": epochs, "batch_size": 25, "seed": 0, "schedule": {"name": "constant"}}
        return onward.train(Plain(editions), dir="run", accept_changes=accept_changes, **settings)

    train(1)
    with pytest.raises(onward.OnwardError, match=r"\n  data contents"):
        train(2, train=1)
    with pytest.raises(onward.OnwardError, match=r"\n  validation data contents"):
        train(2, valid=1)

    assert train(2, True, valid=1).scores["valid"]["loss"] > 10 * metrics("run", "valid")[0]["loss"]
