"""Each start is a new interpreter, because CUDA does not survive a fork."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from runs import assert_same_run, events, manifest, saved, starts, tensors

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
