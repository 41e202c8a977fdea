"""The programs behind the stored run folders. They use only what the manual shows, and must not change.

Their bytes are the same on any x86-64 processor: they use no matrix product, and `launch` turns off the
vector kernels. To add the folders of a new format: python -m formats.programs DIR, from tests/.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.distributed import TCPStore

import onward
from runs import checkpoint, manifest

ALONE = ("trainer", "stream", "search")
IN_PAIRS = ("two-processes", "fsdp")
TOKEN = "not-a-real-token-1"
_PLAIN_KERNELS = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "OMP_NUM_THREADS": "1"}


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.rand(3)), nn.Parameter(torch.rand(3))

    def forward(self, rows):
        return rows * self.weight + self.bias


def error(model, rows):
    return (model(rows + torch.rand_like(rows) / 8) - rows.flip(1)).square().mean()


def kill_point(folder, step):
    """If asked to, die in step 9, once step 6 is saved."""
    if step == 8 and os.environ.get("KILL") == folder:
        while not (checkpoint(folder, 6) / "manifest.json").exists():
            time.sleep(0.01)
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Mirror(onward.Task):
    name_of_run: str
    api_token: str = TOKEN

    def model(self):
        return nn.Sequential(Scale(), Scale())

    def data(self, split):
        return torch.rand(22, 3, generator=onward.generator(split))

    def loss(self, model, batch):
        if model.training:
            kill_point(self.name_of_run, onward.now().step)
        return error(model, batch)

    def metrics(self, outputs):
        return {"closeness": -min(abs(onward.now().step - peak) for peak in (2, 12.5))}


def _task(folder, **settings):
    from formats.programs import Mirror  # under the name that the folder stores, also in __main__

    common = {"steps": 16, "batch_size": 4, "threads": 1, "device": "cpu", "log": {"every": 4}}
    onward.train(Mirror(folder), dir=folder, checkpoint={"every": 6, "keep": 1}, **common, **settings)


def trainer():
    _task(
        "trainer",
        ema=0.5,
        optimizer={"name": "lamb", "lr": 0.1, "clip": 0.5},
        schedule={"name": "plateau", "patience": 0, "factor": 0.5, "warmup": 2},
        eval={"every": 2, "best": ["closeness", "loss"], "top": 2},
    )


def fsdp():
    _task("fsdp", parallel="fsdp", optimizer={"lr": 0.1}, eval={"every": 6})


class Rows:
    def __iter__(self):
        return (torch.rand(3) + number for number in range(18))


def _own_loop(folder, data, rate, **options):
    model = Scale()
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    with onward.Run(folder, save_every=6, keep=1, threads=1, model=model, optimizer=optimizer) as run:
        for step in run.steps(data, 4, steps=12, **options):
            kill_point(folder, run.step)
            for rows in step:
                loss = error(model, rows)
                loss.backward()
                run.log(loss=loss)
            optimizer.step()
            optimizer.zero_grad()


def stream():
    torch.manual_seed(7)  # which format 1 did not take for the run's seed
    _own_loop("stream", Rows(), 0.1)


def search():
    """The second run's rate and data are drawn after the first has ended."""
    onward.seed(3)
    for member in "ab":
        _own_loop(f"search/{member}", torch.rand(20, 3), random.uniform(0.01, 0.1))


def two_processes():
    onward.seed(1)
    _own_loop("two-processes", torch.rand(20, 3), 0.1, slices=4)


def folders_of(name):
    return ["search/a", "search/b"] if name == "search" else [name]


def launch(names, processes, **variables):
    """Run the programs in turn, in the working directory. Returns each process's status and errors."""
    tests = str(Path(__file__).parents[1])
    variables |= _PLAIN_KERNELS | {"PYTHONPATH": os.pathsep.join([tests, os.environ.get("PYTHONPATH", "")])}
    if processes > 1:
        store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        variables |= {"WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1"}
        variables |= {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    code = "; ".join(["from formats import programs", *(f"programs.{n.replace('-', '_')}()" for n in names)])
    started = [
        subprocess.Popen(
            [sys.executable, "-c", code],
            env=os.environ | variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(processes)
    ]
    errors = [process.communicate()[1] for process in started]
    return [process.returncode for process in started], "".join(errors)


def ending(folder):
    """All that a finished run must have in common with its twin."""
    newest = manifest(folder)
    return {
        "kept": newest["kept"],
        "log": newest["log"]["checksum"],
        "last row": Path(folder, "metrics.jsonl").read_text().splitlines()[-1],
        "digests": {
            str(step): {
                name: stored["digest"]
                for name, stored in manifest(folder, step)["objects"].items()
                if name != "run.found"  # which format 1 lacks
            }
            for step in sorted({newest["progress"]["step"], *newest["kept"].values()})
        },
    }


def _make(target):
    """Killed runs, an export, and how each run ends when it is left alone."""
    from onward.cli import app

    scratch, endings = Path("/tmp/runs"), {}
    scratch.mkdir()
    os.chdir(scratch)
    for name in (*ALONE, *IN_PAIRS):
        processes = 1 + (name in IN_PAIRS)
        statuses, errors = launch([name], processes)
        assert not any(statuses), errors
        endings |= {folder: ending(folder) for folder in folders_of(name)}
        if name == "trainer":
            app(["export", name, "--out", str(target / "export")], standalone_mode=False)
        shutil.rmtree(name)
        assert -signal.SIGKILL in launch([name], processes, KILL=folders_of(name)[-1])[0]
        shutil.copytree(name, target / name, ignore=shutil.ignore_patterns(".lease", ".lock"))
    (target / "endings.json").write_text(json.dumps(endings, indent=1) + "\n")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    _make(Path(sys.argv[1]).absolute())
