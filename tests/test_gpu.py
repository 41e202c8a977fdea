"""Each start is a new interpreter, because CUDA does not survive a fork."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from recipes.tiny_gpt import make_tiny_gpt, write_table, write_text
from recipes.translating import arguments, write_pairs
from runs import assert_same_run, events, manifest, saved, starts, tensors
from tiny_encoder import make_tiny_encoder

GPUS = torch.cuda.device_count()
VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS))))
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a CUDA GPU")

TASK = """
import dataclasses, os, torch, onward
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(50, 64), nn.LSTM(64, 64, 2, batch_first=True, dropout=0.2)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(64, 4, batch_first=True) for _ in range(2))
        self.read = nn.Linear(64, 50)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        if "FORBID_SYNCS" not in os.environ:  # cuDNN syncs to seed its dropout
            hidden = self.lstm(hidden)[0]
        for layer in self.layers:
            hidden = layer(hidden)
        return self.read(hidden)

@dataclasses.dataclass
class Words(onward.Task):
    defaults = {"steps": 60, "batch_size": 32, "slices": 2, "threads": 1, "optimizer": {"clip": 1.0},
                "checkpoint": {"every": 10}, "eval": {"every": 20}}

    def model(self):
        return Net()

    def data(self, split):
        return torch.randint(50, (256, 256))

    def loss(self, model, tokens):
        if "FORBID_SYNCS" in os.environ:
            is_quiet = model.training and 2 <= onward.now().step <= 7
            torch.cuda.set_sync_debug_mode("error" if is_quiet else "default")
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.roll(1, 1).flatten())
"""


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE)


def start(folder, *settings, processes=1):
    Path("words.py").write_text(TASK)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
    ]
    arguments = ["-m", "onward", "train", "words.py:Words", f"dir={folder}", *settings]
    return subprocess.Popen([sys.executable, *(torchrun if processes > 1 else []), *arguments])


def train(*arguments, **options):
    assert start(*arguments, **options).wait() == 0


def kill_after_a_save(*arguments, **options):
    with start("run", *arguments, **options) as process:
        while max(saved("run"), default=0) < 10:
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    time.sleep(1)  # for the processes that torchrun leaves


@pytest.mark.parametrize(
    "setting",
    ["precision=fp32", "precision=bf16", "precision=fp16", "compile=true", "activation_checkpointing=true"],
)
def test_a_killed_run_is_exact(setting):
    train("whole", setting)
    kill_after_a_save(setting)
    train("run", setting)

    assert 0 < starts("run")[1] < 60
    assert manifest("run")["environment"]["gpu"]
    assert not events("run", "inexact")
    assert_same_run("run", "whole")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_that_does_not_log_does_not_wait_for_the_gpu(monkeypatch, precision):
    monkeypatch.setenv("FORBID_SYNCS", "1")

    train("run", "steps=10", f"precision={precision}")


def test_a_checkpoint_moves_between_the_gpu_and_the_cpu():
    for steps, device in ((2, "cuda"), (4, "cpu"), (6, "cuda")):
        train("run", f"steps={steps}", f"device={device}")

    assert starts("run") == [0, 2, 4]
    assert {row["step"] for row in events("run", "inexact")} == {2, 4}


def test_kernels_that_are_not_deterministic_are_reported():
    for steps in (2, 4):
        train("run", f"steps={steps}", "deterministic=false")

    assert "not set to be deterministic" in events("run", "inexact")[0]["reason"]


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_two_gpus_give_the_bytes_of_one():
    train("whole")
    kill_after_a_save(processes=2)
    train("run")

    assert_same_run("run", "whole")


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_fsdp_resumes_exactly():
    train("whole", "parallel=fsdp", processes=2)
    kill_after_a_save("parallel=fsdp", processes=2)
    train("run", "parallel=fsdp", processes=2)

    assert tensors("run") == tensors("whole")


FLOWS = "glow task.train=[images.npy,images.npy] task.levels=2 task.depth=2 task.width=8 batch_size=8"
RECIPES = {
    "classify": "classify task.train=rows.csv task.valid=rows.csv task.text=a task.model=encoder",
    "gpt": "gpt task.train=text.txt task.width=32 task.layers=1 task.context=16 task.sample_length=8",
    "gpt-choice": "gpt task.mode=choice task.train=rows.csv task.text=a task.choices=[b,c] task.model=causal",
    "ehr": "ehr task.train=events.csv task.layers=1",
    "transformer": arguments(adversary={"warmup_epochs": 0, "neighbours": 3}),
    "lstm": arguments(architecture="lstm", adversary={"warmup_epochs": 0}),
    "hybrid": arguments(architecture="hybrid", characters="cnn"),
    "glow": f"{FLOWS} task.mode=paired task.latent_loss=l1",
    "dual-glow": f"{FLOWS} task.mode=conditional task.mixing=lu",
    "spectrogram": "spectrogram task.train=signal.npy task.valid=signal.npy task.test_size=0 task.rate=1000 "
    "task.window=1.5 task.layers=1 task.width=48 task.feed_forward=48",
}


def recipe(name):
    """The arguments of a tiny run, with its files written."""
    chance = np.random.default_rng(0)
    np.save("images.npy", chance.integers(256, size=(40, 8, 8), dtype=np.uint8))
    np.save("signal.npy", chance.normal(size=(4, 2000)))
    write_pairs(count=200), write_pairs("valid", 4), write_text(), write_table()
    rows = (
        f"{patient},2020-01-{day + 10},C{chance.integers(9)}\n" for patient in range(80) for day in range(5)
    )
    Path("events.csv").write_text("patient,date,code\n" + "".join(rows))
    make_tiny_gpt("causal"), make_tiny_encoder(Path("encoder"))
    given = RECIPES[name]
    return given.split() if isinstance(given, str) else given


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_passes_the_drill_in_bf16(name):
    given = [*recipe(name), "steps=8", "precision=bf16", "threads=1", "device=cuda", "--kills", "1"]

    done = subprocess.run([sys.executable, "-m", "onward", "drill", *given], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr


OWN_LOOP = """
import os, sys, torch, onward
from torch import nn

torch.manual_seed(0)
device = f"cuda:{torch.cuda.device_count() - 1}"
model = nn.Sequential(nn.Embedding(50, 64), nn.TransformerEncoderLayer(64, 4, batch_first=True)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
with onward.Run(sys.argv[1], model=model, optimizer=optimizer) as run:
    run.state.setdefault("sum", torch.zeros((), device=device))
    for tokens in run.batches(torch.randint(50, (64, 1024)), 16, steps=int(sys.argv[2])):
        with torch.autocast("cuda", torch.bfloat16):
            hidden = model(tokens.to(device))
        if sys.argv[1] == "pooled":
            hidden = nn.functional.adaptive_avg_pool2d(hidden.float(), 3)
        (loss := hidden.square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        run.state["sum"] += loss.detach()
"""


def test_an_own_loop_is_exact_unasked_unless_an_operation_has_no_deterministic_kernel():
    for folder, steps in (("whole", 8), ("run", 4), ("run", 8), ("pooled", 2)):
        subprocess.run([sys.executable, "-c", OWN_LOOP, folder, str(steps)], check=True)

    assert_same_run("run", "whole")
    assert not manifest("run")["inexact"]
    assert "adaptive_avg_pool2d" in manifest("pooled")["inexact"][0]
