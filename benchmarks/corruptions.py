"""Damages a checkpoint at random. `onward check` must find it, and a resume must pass over it and be exact.

python benchmarks/corruptions.py [COUNT]
"""

import io
import random
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path

import torch
from torch import nn

import onward
from onward.tools.check import check_run
from onward.tools.diff import compare_runs

HARMS = (
    "one bit",
    "random bytes",
    "zeroed block",
    "truncated",
    "appended to",
    "deleted",
    "from another step",
)


def train(folder: Path, steps: int) -> None:
    onward.seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    with (
        redirect_stderr(io.StringIO()),
        onward.Run(folder, model=model, optimizer=optimizer, save_every=2) as run,
    ):
        for inputs in run.batches(torch.randn(64, 8), 8, steps=steps):
            loss = model(inputs).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.state["recent"] = loss.detach()
            run.log(loss=loss)


def harmed(path: Path, harm: str, chance: random.Random) -> bytes | None:
    data = bytearray(path.read_bytes())
    place = chance.randrange(len(data))
    length = min(chance.randint(1, 512), len(data) - place)
    match harm:
        case "one bit":
            data[place] ^= 1 << chance.randrange(8)
        case "random bytes":
            data[place : place + length] = chance.randbytes(length)
        case "zeroed block":
            data[place : place + length] = bytes(length)
        case "truncated":
            del data[place:]
        case "appended to":
            data += chance.randbytes(length)
        case "from another step":
            return (path.parents[1] / "step-00000002" / path.name).read_bytes()
        case "deleted":
            return None
    return bytes(data)


def main(count: int, root: Path) -> None:
    torch.set_num_threads(1)
    train(root / "whole", 5)
    train(root / "sound", 4)
    chance, run = random.Random(0), root / "run"
    tried, missed = Counter[str](), Counter[str]()
    while tried.total() < count:
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(root / "sound", run)
        path, harm = chance.choice(sorted(run.glob("checkpoints/step-00000004/*"))), chance.choice(HARMS)
        data = harmed(path, harm, chance)
        if data == path.read_bytes():
            continue
        path.unlink() if data is None else path.write_bytes(data)
        tried[harm] += 1
        missed["unnoticed by check"] += check_run(str(run), lambda _: None)
        train(run, 5)
        missed["unnoticed on resume"] += not (run / "damaged" / "step-00000004").exists()
        missed["inexact after resume"] += not compare_runs(str(root / "whole"), str(run)).is_same
    print(f"{tried.total()} corruptions: {dict(tried)}\n{dict(missed)}")
    sys.exit(bool(missed.total()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 1000, Path(scratch))
