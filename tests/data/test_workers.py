"""Spawned workers, as on macOS, give the bytes of forked ones and of none."""

import functools
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from dataclasses import is_dataclass
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest
import torch

import onward
import processes
from onward import OnwardError, seeds
from onward.data import workers
from onward.data.loading import Loader, Request
from onward.script_seeds import leaving_no_trace
from processes import call, script
from runs import assert_same_run, starts

# No guard, and all that a pickle by name would lose or refuse.
SCRIPT = """
import functools, multiprocessing, os, signal, sys, threading, time
from typing import NamedTuple
import numpy as np, torch, onward

folder, method, workers, *stop = sys.argv[1:]
multiprocessing.set_start_method(method)
torch.set_default_dtype(torch.float64)
with open(f"{folder}.runs", "a") as file:
    file.write("once")


class Batch(NamedTuple):
    inputs: torch.Tensor
    noise: float


@functools.cache
def scale(epoch):
    return epoch + SHIFT


class Rows:
    def __len__(self):
        return 6

    @functools.cached_property
    def table(self):
        return torch.arange(18.0).reshape(6, 3)

    def __getitem__(self, index):
        return self.table[index].sin() * scale(run.epoch) + torch.randn(3)


onward.seed(0)
SHIFT = np.random.rand()
model = torch.nn.Linear(3, 1)
collate = lambda rows: Batch(torch.stack(rows), np.random.rand())
run = onward.Run(folder, model=model, rng=torch.Generator(), threads=1)
for batch in run.batches(Rows(), 2, epochs=4, workers=int(workers), collate=collate):
    assert type(batch) is Batch
    model.weight.data += batch.inputs.mean(0) * batch.noise
    if stop and run.step == 3:
        os.killpg(0, signal.SIGTERM)
        time.sleep(0.2)  # time enough for a worker to die of it
"""
TASK = """
from dataclasses import dataclass
import torch, onward


@dataclass
class Batch:
    inputs: torch.Tensor


@dataclass
class Mine(onward.Task):
    noise: float = 1.0

    def model(self): return torch.nn.Linear(2, 1)
    def data(self, split): return torch.randn(8, 2) if split != "test" else None
    def collate(self, rows): return Batch(torch.stack(rows) + self.noise * torch.randn(()))
    def loss(self, model, batch): return model(batch.inputs).square().mean()
"""


@pytest.fixture
def not_forked(monkeypatch):
    """Workers share nothing with this process, as spawned ones, but come from the tests' quick server."""
    call(int).ok()
    monkeypatch.setattr(workers, "_context", lambda: processes._context)
    with leaving_no_trace():
        yield


def loaded(dataset, count, collate=list, examples=(0,)):
    request = Request("load", 0, seeds.Moment(0, 0), {0: list(examples)})
    (slices,) = Loader(dataset, collate, 0, count).load([request])
    return slices[0]


class Asking:
    def __init__(self, ask):
        self.ask = ask

    def __len__(self):
        return 1

    def __getitem__(self, _index):
        return self.ask()


@pytest.mark.slow
def test_a_plain_script_gives_the_same_run_and_stops_cleanly_with_spawned_workers():
    Path("train.py").write_text(SCRIPT)

    command = [sys.executable, "train.py", "mixed", "spawn", "1", "stop"]
    stopped = subprocess.run(command, capture_output=True, text=True, start_new_session=True)

    assert stopped.returncode == 128 + signal.SIGTERM, stopped.stderr
    assert stopped.stderr.endswith("saved step 4 and stopped for SIGTERM. The same command resumes.\n")
    assert Path("mixed.runs").read_text() == "once"
    call(script, "train.py", "mixed", "fork", 2).ok()
    call(script, "train.py", "alone", "fork", 0).ok()
    assert starts("mixed") == [0, 4]
    assert_same_run("mixed", "alone")


@pytest.mark.parametrize(
    ("platform", "default", "chosen", "used"),
    [
        ("linux", "forkserver", None, "fork"),
        ("linux", "forkserver", "spawn", "spawn"),
        ("linux", "fork", "forkserver", "spawn"),
        ("darwin", "spawn", None, "spawn"),
        ("darwin", "spawn", "fork", "fork"),
    ],
)
def test_linux_forks_and_macos_spawns_unless_told_otherwise(monkeypatch, platform, default, chosen, used):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: [default])
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: chosen)

    assert workers._context().get_start_method() == used


def test_a_task_from_a_file_trains_through_phases_and_validates(not_forked):
    Path("signal.py").write_text(TASK)  # whose name leads to another module
    settings = {
        "seed": 0,
        "batch_size": 4,
        "threads": 1,
        "phases": [{"steps": 1}, {"steps": 1, "task": {"noise": 3}}],
    }

    for count in (0, 1):
        onward.train("signal.py:Mine", dir=str(count), workers=count, **settings)

    assert_same_run("1", "0")


def test_a_file_of_the_users_goes_as_it_is_now_or_else_is_imported_again(not_forked, monkeypatch):
    Path("my_config.py").write_text("size = 32\ndef ask(): return size")
    Path("my_table.py").write_text("file = open('my_config.py', 'rb')\ndef ask(): return file.read(4)")
    monkeypatch.syspath_prepend(Path.cwd())
    config, table = import_module("my_config"), import_module("my_table")
    config.size = 64

    with table.file:
        assert [loaded(Asking(module.ask), 1) for module in (config, table)] == [[64], [b"size"]]


def recipe_settings(name):
    from recipes import tiny_gpt, translating
    from tiny_encoder import make_tiny_encoder

    chance = np.random.default_rng(0)
    match name:
        case "classify":
            return {
                "train": tiny_gpt.write_table(),
                "text": "a",
                "pretrained": str(make_tiny_encoder("tiny")),
            }
        case "ehr":
            rows = (f"p{n // 4},DX{n % 7},1987-0{1 + n % 4}-01\n" for n in range(160))
            Path("events.csv").write_text("patient,code,date\n" + "".join(rows))
            return {"train": Path("events.csv")}
        case "glow":
            np.save("images.npy", chance.integers(256, size=(20, 8, 8), dtype=np.uint8))
            return {"train": Path("images.npy"), "levels": 2, "augment": "affine"}
        case "gpt":
            return {"train": tiny_gpt.write_text(), "vocabulary": 280, "context": 16}
        case "spectrogram":
            np.save("signal.npy", chance.normal(size=(2, 5120)))
            packed = Path(shutil.make_archive("packed", "zip", ".", "signal.npy"))
            return {"train": packed, "rate": 128, "window": 10, "valid_size": 0, "test_size": 0}
        case "translate":
            return {"train": translating.write_pairs(), "tokens": "words"}
    return {}


def as_bytes(batch):
    if isinstance(batch, torch.Tensor | np.ndarray):
        return batch.dtype, batch.shape, np.asarray(batch).tobytes()
    if isinstance(batch, list | tuple):
        return [as_bytes(part) for part in batch]
    batch = vars(batch) if is_dataclass(batch) else batch
    return as_bytes(list(batch.items())) if isinstance(batch, Mapping) else batch


@pytest.mark.parametrize("recipe", entry_points(group="onward.recipes"), ids=lambda recipe: recipe.name)
def test_each_recipe_can_be_sent(not_forked, recipe):
    task = recipe.load()(**recipe_settings(recipe.name))
    data = task.data("train")
    task.model()

    alone, sent = (loaded(data, count, task.collate, range(4)) for count in (0, 1))

    assert type(sent) is type(alone)
    assert as_bytes(sent) == as_bytes(alone)


def test_arrays_arrive_as_they_lie_and_mapped_files_stay_mapped(not_forked):
    np.save("big.npy", np.arange(4096.0).reshape(64, 64))
    mapped, tensor = np.load("big.npy", mmap_mode="r"), torch.arange(24).reshape(4, 6).bfloat16()
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(9.0), 4)
    arrays = [np.asarray(mapped)[::-2, 3], np.asfortranarray(np.eye(3))[1:], windows, mapped[:1].copy()]
    tensors = [tensor.T[1:], tensor[2], torch.zeros(0, 2), torch.ones(2, dtype=torch.uint16)]
    epoch = processes._context.Value("i", 7)

    def look():
        return (
            [(array.strides, array.tolist()) for array in arrays],
            [(t.dtype, t.stride(), t.data_ptr() % 64, t.tolist()) for t in tensors],
            tensors[1].data_ptr() - tensors[0].data_ptr(),
            epoch.value,
            str(Path("big.npy").resolve()) in Path("/proc/self/maps").read_text(),
        )

    assert loaded(Asking(look), 1) == [look()]


def test_what_cannot_be_sent_either_way_is_refused(not_forked):
    class Unopenable:
        def __reduce__(self):
            return open, ("gone",)

    with open("rows.bin", "wb") as file, pytest.raises(OnwardError, match=r"cannot be sent to .* workers=0"):
        loaded(Asking(file.tell), 1)
    with pytest.raises(OnwardError, match=r"cannot be sent to .*'gone'"):
        loaded(Asking(Unopenable()), 1)
    with pytest.raises(OnwardError, match=r"A batch cannot be sent from its loader worker: .*lock"):
        loaded(Asking(threading.Lock), 1)


@pytest.mark.parametrize("what", ["`rng` is drawn from", "old copy of run.state", "cannot log"])
def test_a_spawned_worker_may_not_use_tracked_state(not_forked, what):
    rng, model = torch.Generator(), torch.nn.Linear(1, 1)
    model.unpicklable = iter(os.scandir())
    with onward.Run("run", rng=rng, model=model) as run, pytest.raises(OnwardError, match=what):
        asks = {"`": functools.partial(rng.manual_seed, 1), "o": lambda: run.state, "c": lambda: run.log(a=1)}
        list(run.batches(Asking(asks[what[0]]), 1, epochs=1, workers=1, collate=len))
    model.unpicklable.close()


def test_a_forked_worker_does_not_ask_cuda_about_a_tracked_generator():
    def load():
        is_pinned = torch.Tensor.is_pinned
        torch.Tensor.is_pinned = lambda self: (
            os._exit(1) if torch.utils.data.get_worker_info() else is_pinned(self)
        )
        with onward.Run("run", rng=torch.Generator()) as run:
            return [batch.tolist() for batch in run.batches(range(2), 2, epochs=1, workers=1, shuffle=False)]

    assert call(load).ok().value == [[0, 1]]
