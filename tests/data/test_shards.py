"""Each process reads only its share of a stream of shards, and the bytes do not tell how many there are."""

import gzip
import io
import json
import multiprocessing
import os
import random
import tarfile
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import ClassVar

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from torch import nn
from torch.utils.data import DataLoader

import internals
import onward
import toy
from onward import OnwardError
from processes import call, die, preloading, together
from runs import assert_same_run, events, metrics, starts

UNEVEN = (21, 3, 0, 40, 9, 14)


def write(ending, sizes=UNEVEN, padding=0):
    for shard, (first, end) in enumerate(pairwise(accumulate(sizes, initial=0))):
        path, rows = (
            Path(f"{shard:02}.{ending}"),
            [{"id": n, "text": "x" * padding} for n in range(first, end)],
        )
        if ending == "parquet":
            table = pa.Table.from_pylist(rows, pa.schema({"id": pa.int64(), "text": pa.string()}))
            parquet.write_table(table, path, row_group_size=8)
        elif "tar" in ending:
            with tarfile.open(path, "w:gz" if "gz" in ending else "w") as archive:
                for row in rows:
                    for key, value in row.items():
                        member = tarfile.TarInfo(f"a.b/{'é' * (row['id'] % 2)}{row['id']}.{key}")
                        member.size = len(contents := str(value).encode())
                        archive.addfile(member, io.BytesIO(contents))
        else:
            text = "".join(json.dumps(row) + "\n" for row in rows).encode()
            path.write_bytes(gzip.compress(text) if "gz" in ending else text)


def noisy(row):
    return {"id": int(row["id"]), "noise": random.random() + np.random.rand() + torch.rand(()).item()}


def files(ending="jsonl", **options):
    return onward.stream(f"*.{ending}", **{"shuffle_buffer": 10, "transform": noisy} | options)


def collate(rows):
    return torch.tensor([[int(row["id"]), float(row.get("noise", 0)), random.random()] for row in rows])


def train(folder, make=files, kill_at=None, *, size=10, slices=4, epochs=2, steps=None, **options):
    """Dies in the step that follows `kill_at` finished ones. Returns how many bytes the loop has read."""
    loading = {key: options.pop(key) for key in ("drop_last", "workers") if key in options}
    nested, stream, objects = options.pop("nested", False), make(), toy.parts()
    with onward.Run(folder, **{"save_every": 1, "threads": 1} | options, **objects) as run:

        def learn(**length):
            for step in run.steps(stream, size, slices=slices, collate=collate, **loading, **length):
                if run.step == kill_at:
                    internals.settle(run)
                    die()
                for batch in step:
                    objects["model"](batch.sin()).square().mean().backward()
                    with open(f"{folder}.seen", "a") as seen:
                        print(json.dumps([run.epoch, run.step, batch[:, 0].int().tolist()]), file=seen)
                    run.log(total=batch.sum())
                objects["optimizer"].step()
                objects["optimizer"].zero_grad()

        before = psutil.Process().io_counters().read_chars
        for _ in run.epochs(epochs) if nested else ():
            learn()
        if not nested:
            learn(epochs=epochs, steps=steps)
        return psutil.Process().io_counters().read_chars - before


def slices_seen(folder):
    return list(map(json.loads, Path(f"{folder}.seen").read_text().splitlines()))


def seen(folder, epoch=0):
    return [n for number, _, ids in slices_seen(folder) if number == epoch for n in ids]


def batch_sizes(folder):
    return list(Counter(step for _, step, ids in slices_seen(folder) for _ in ids).values())


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [UNEVEN, (50, 37)], ids=["uneven", "fewer shards than slices"])
def test_equal_bytes_on_any_number_of_processes_and_across_kills(sizes):
    write("jsonl", sizes)
    train("on1")
    for count in (2, 4):
        together(count, train, f"on{count}").ok()
        assert_same_run(f"on{count}", "on1")
    together(4, train, "run", files, 2).killed()
    together(2, train, "run", files, 7, workers=2).killed()
    call(train, "run", files, 9, workers=3).killed()
    together(3, train, "run").ok()

    assert [(e["step"], e["processes"]) for e in events("run", "start")] == [(0, 4), (2, 2), (7, 1), (9, 3)]
    assert_same_run("run", "on1")
    assert batch_sizes("on1") == ([10] * 8 + [7]) * 2
    assert sorted(seen("on1", 0)) == sorted(seen("on1", 1)) == list(range(87))
    assert seen("on1", 0) != seen("on1", 1)


@pytest.mark.slow
def test_each_process_reads_only_its_share():
    write("jsonl", [50] * 8, padding=40_000)
    total = sum(path.stat().st_size for path in Path().glob("*.jsonl"))

    for outcome in together(4, train, "run", size=40, epochs=1, save_every=99).ok():
        assert total / 4 <= outcome.value < 1.2 * total / 4


@pytest.mark.slow
def test_a_resume_near_the_end_reads_only_its_buffers():
    write("jsonl", [2500] * 4, padding=1000)
    make, options = partial(files, shuffle_buffer=100, transform=None), {"size": 200, "save_every": 99}
    train("run", make, steps=45, **options)

    # In a process of its own, since a run also reads the source of every test that pytest has loaded.
    read = call(train, "run", make, steps=46, **options).ok().value

    # For each of 4 readers: its window, the next, and the file's own buffer.
    assert read < 4 * (2 * 100 * 1030 + 2**17)
    train("whole", make, steps=46, **options)
    assert_same_run("run", "whole")


def lines(path):
    for line in Path(path).read_text().splitlines():
        if random.random() < 0.9:
            yield noisy(json.loads(line))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl.gz", "parquet", "tar", "tar.gz", "read", "url", "mixture"])
def test_every_kind_of_file_resumes_at_any_step(kind):
    write(kind if "." in kind or kind in ("parquet", "tar") else "jsonl")
    make = {
        "read": partial(files, read=lines, transform=None),
        "url": lambda: onward.stream(f"file://{Path.cwd()}/*.jsonl", shuffle_buffer=10),
        "mixture": lambda: onward.mix([files(), [{"id": -1}]], [9, 1], size=87),
    }.get(kind, partial(files, kind))
    train("whole", make, slices=2, steps=12, save_every=99)
    for steps in (1, 3, 4, 8, 9, 12):
        train("run", make, slices=2, steps=steps, save_every=99)

    assert_same_run("run", "whole")
    assert kind in ("read", "mixture") or sorted(seen("run")) == list(range(87))


def test_the_order_is_pinned():
    write("jsonl")
    train("run", steps=1, seed=1)

    assert seen("run") == [6, 8, 3, 73, 76, 66, 21, 23, 27, 29]


def test_without_a_buffer_one_reader_gives_the_files_in_order():
    write("tar")
    train("run", partial(files, "tar", shuffle_buffer=0), slices=1, size=50, epochs=1)

    assert seen("run") == list(range(87))
    assert next(iter(onward.stream(Path().glob("*.tar")))) == {"__key__": "a.b/0", "id": b"0", "text": b""}


def test_a_plain_loop_leaves_the_global_generators_alone_and_a_loaders_workers_share_the_files():
    write("jsonl")
    onward.seed(1)
    rows, after = list(files()), noisy({"id": 0})
    onward.seed(1)

    assert after == noisy({"id": 0})
    assert len({row["noise"] for row in rows}) == 87
    assert sorted(row["id"] for row in DataLoader(files(), None, num_workers=2)) == list(range(87))


@pytest.mark.slow
def test_drop_last_and_a_loop_for_each_epoch():
    write("jsonl")
    train("whole", drop_last=True, nested=True)
    call(train, "run", files, 8, drop_last=True, nested=True, workers=1).killed()
    together(2, train, "run", drop_last=True, nested=True).ok()

    assert_same_run("run", "whole")
    assert batch_sizes("whole") == [10] * 16


def test_accepted_new_slices_lose_and_repeat_no_example():
    write("jsonl")
    train("run", steps=3)
    train("run", slices=3, size=50, epochs=1, accept_changes=True)

    assert sorted(seen("run")) == list(range(87))


def test_changed_files_are_refused():
    write("jsonl")
    train("run", steps=1)
    write("jsonl", padding=1)

    with pytest.raises(OnwardError, match=r"data +6 files"):
        train("run", steps=2)


@pytest.mark.slow
def test_run_batches_gives_each_process_its_own_shards():
    def batches(wrap):
        with onward.Run("run") as run:
            data = (DataLoader(files(), 4),) if wrap else (files(shuffle_buffer=0), 4)
            return [batch["id"].tolist() for batch in run.batches(*data, epochs=1)]

    write("jsonl", (2, 6))

    assert "would read the same shards" in together(2, batches, True).err
    assert [each.value for each in together(2, batches, False).ok()] == [[[0, 1], [6, 7]], [[2, 3], [4, 5]]]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_do_the_reading_and_keep_the_layout_of_tensors(method):
    def rows(folder, workers):
        multiprocessing.set_start_method(method, force=True)
        own = np.random.default_rng()

        def decode(row):
            image, array = torch.rand(2, 3, 4).permute(2, 0, 1), own.random((2, 3, 4)).transpose(2, 0, 1)
            return os.getpid(), image[1:].bfloat16(), array

        with onward.Run(folder, seed=0) as run:
            (batch,) = run.batches(files(transform=decode), 5, steps=1, workers=workers, collate=list)
        assert all((pid != os.getpid()) == bool(workers) for pid, *_ in batch)
        return [(image.tolist(), image.stride(), array.tolist(), array.strides) for _, image, array in batch]

    write("jsonl")

    assert call(rows, "ahead", 1).ok().value == call(rows, "alone", 0).ok().value


@dataclass
class Streamed(onward.Task):
    fails_at: ClassVar = None
    defaults: ClassVar = {"batch_size": 10, "slices": 4, "threads": 1, "epochs": 2}

    def model(self):
        return nn.Linear(3, 1)

    def data(self, split):
        return files() if split != "test" else None

    def collate(self, examples):
        return collate(examples)

    def loss(self, model, batch):
        if model.training and onward.now().step == self.fails_at:
            raise RuntimeError("out of memory")
        return (model(batch.sin()) - 1).square().sum()


def train_task(folder, fails_at=None, **settings):
    Streamed.fails_at = fails_at
    onward.train(Streamed(), dir=folder, **settings)


@pytest.mark.slow
def test_the_trainer_saves_the_place_before_a_step_that_fails():
    write("jsonl")
    call(train_task, "whole").ok()
    assert "out of memory" in call(train_task, "run", 5).err
    together(2, train_task, "run").ok()

    assert starts("run") == [0, 5]
    assert_same_run("run", "whole")
    assert len(metrics("run", "valid")) == 3


@pytest.mark.slow
def test_a_bad_line_stops_all_processes_and_the_run_goes_on_once_it_is_mended():
    write("jsonl", (200, 200))
    make, options = partial(files, shuffle_buffer=0), {"slices": 2, "size": 64, "epochs": 1, "save_every": 99}
    train("whole", make, **options)
    good = (path := Path("01.jsonl")).read_text()
    path.write_text(good.replace('{"id": 350', '?"id": 350'))
    failed = together(2, train, "run", make, **options)
    path.write_text(good)
    train("run", make, **options)

    assert failed.statuses == [2, 2]
    assert "Line 151 of 01.jsonl is not JSON" in failed.err
    assert starts("run") == [0, 4]
    assert_same_run("run", "whole")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: onward.stream("*.none"), "No file matches"),
        (lambda: onward.stream([]), "one or more files"),
        (lambda: onward.stream(["."]), "is not a file"),
        (lambda: onward.stream("a.csv"), "give read="),
        (lambda: onward.stream("a.json"), "it is a list"),
        (lambda: onward.stream("02.tar"), "is empty"),
        (lambda: onward.stream("short.tar"), "short.tar cannot be read: it is cut short"),
        (lambda: onward.stream("spoilt.tar"), "spoilt.tar cannot be read: no header at 1024"),
        (lambda: onward.stream("a.parquet"), "a.parquet cannot be read"),
        (lambda: onward.stream("a.jsonl.gz"), "a.jsonl.gz cannot be read"),
        (lambda: onward.stream("*.tar", shuffle_buffer=True), "shuffle_buffer must be a whole number"),
        (lambda: onward.stream("*.tar", transform=1), "transform must be a function"),
    ],
)
def test_bad_files_and_arguments_are_refused(make, message):
    write("tar")
    Path("short.tar").write_bytes(Path("00.tar").read_bytes()[:1536])
    Path("spoilt.tar").write_bytes(Path("00.tar").read_bytes()[:1024] + b"?" * 2048)
    Path("a.json").write_text('[{"id": 1}]')
    for name in ("a.csv", "a.parquet", "a.jsonl.gz"):
        Path(name).write_text("id\n1\n")

    with pytest.raises(OnwardError, match=message):
        train("run", make)


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    for name, value in {"HF_HUB_OFFLINE": 1, "HF_DATASETS_OFFLINE": 1, "HF_HOME": tmp_path / "hf"}.items():
        monkeypatch.setenv(name, str(value))
    write("parquet", (21, 3, 40, 9, 14))
    return pytest.importorskip("datasets")


def generate(firsts):
    for first in firsts:
        yield from (noisy({"id": n}) for n in range(first, min(87, first + 20)))


def in_batches(rows):
    return {"id": rows["id"][::-1], "noise": [random.random() for _ in rows["id"]]}


def hugging_face(source, change, seed=1):
    import datasets

    if source == "generator":
        rows = datasets.IterableDataset.from_generator(generate, gen_kwargs={"firsts": [*range(0, 87, 20)]})
    else:
        rows = datasets.load_dataset("parquet", data_files="*.parquet", cache_dir="cache", streaming=True)
        rows = rows["train"].select_columns("id")
    steps = {
        "shuffle": lambda rows: rows.shuffle(seed=seed, buffer_size=12),
        "map": lambda rows: rows.map(noisy),
        "batched": lambda rows: rows.map(in_batches, batched=True, batch_size=7),
        "filter": lambda rows: rows.filter(lambda row: row["id"] % 5),
        "torch": lambda rows: rows.with_format("torch"),
    }
    for name in change.split():
        rows = steps[name](rows)
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("source", ["parquet", "generator"])
@pytest.mark.parametrize(
    "change", ["batched", "shuffle torch", "shuffle filter batched map", "map batched filter shuffle"]
)
def test_a_hugging_face_stream_resumes_without_reading_again(datasets, recwarn, source, change):
    make, options = partial(hugging_face, source, change), {"slices": 2, "size": 14, "save_every": 99}
    train("whole", make, steps=9, **options)
    for steps in (1, 3, 5, 6, 7, 9):
        train("run", make, steps=steps, **options)

    assert_same_run("run", "whole")
    assert sorted(seen("run")) == [n for n in range(87) if n % 5 or "filter" not in change]
    assert not [warning for warning in recwarn if "again" in str(warning.message)]


@pytest.mark.slow
def test_a_hugging_face_stream_gives_equal_bytes_on_any_number_of_processes(datasets):
    make = partial(hugging_face, "parquet", "map shuffle filter batched")
    with preloading("datasets"):
        call(train, "whole", make).ok()
        together(4, train, "run", make, 3).killed()
        together(2, train, "run", make, 9, workers=1).killed()
        together(3, train, "run", make).ok()

    assert starts("run") == [0, 3, 9]
    assert_same_run("run", "whole")
    assert seen("whole", 0) != seen("whole", 1)


def test_a_shuffle_without_a_seed_is_refused_at_a_resume(datasets):
    make = partial(hugging_face, "generator", "shuffle", seed=None)
    train("run", make, steps=1)

    with pytest.raises(OnwardError, match="stream's shuffle"):
        train("run", make, steps=2)


@pytest.mark.slow
def test_a_sharded_model_reads_shards_alike_on_any_number_of_processes():
    write("jsonl", (21, 3, 0, 40, 9, 9))
    together(2, train_task, "on2", parallel="fsdp").ok()
    together(3, train_task, "on3", parallel="fsdp", workers=1).ok()

    assert metrics("on3") == metrics("on2") != []
