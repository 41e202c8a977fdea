"""Each recipe's example at its usual data and at ten times that: time to prepare, a step, and peak memory.

Each is run once, in a new process on one thread, with an empty cache and without validation.
"""

import gzip
import os
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from measuring import DATA, EXAMPLES, in_turn, now, peak_megabytes, timing_steps

FIRST, STEPS = 3, 15
Settings = dict[str, Any]


def repeated(name: str, folder: Path, times: int) -> str:
    with (gzip.open if name.endswith(".gz") else open)(DATA / name, "rb") as file:
        (path := folder / Path(name).name.removesuffix(".gz")).write_bytes(file.read() * times)
    return str(path)


def classify(folder: Path, times: int) -> Settings:
    return {
        "task.train": repeated("goemotions/train.tsv.gz", folder, times),
        "task.valid": None,
        "task.test": None,
    }


def gpt(folder: Path, times: int) -> Settings:
    return {"task.train": repeated("shakespeare/input.txt", folder, times), "task.valid_size": 0}


def translate(folder: Path, times: int) -> Settings:
    files = [repeated(f"multi30k/train.{side}.gz", folder, times) for side in ("de", "en")]
    return {"task.train": files, "task.valid": None, "task.test": None}


def ehr(folder: Path, times: int) -> Settings:
    header, *rows = (DATA / "ehr/synthea/conditions.csv").read_text().splitlines()
    cells = [row.split(",", 2) for row in rows]
    copies = (f"{start},{stop},{copy}-{rest}" for copy in range(times) for start, stop, rest in cells)
    (folder / "conditions.csv").write_text("\n".join([header, *copies]))
    return {"task.train": str(folder / "conditions.csv"), "task.held_out": [0, 0]}


def glow(folder: Path, times: int) -> Settings:
    pixels = np.frombuffer(
        gzip.decompress((DATA / "mnist/t10k-images-idx3-ubyte.gz").read_bytes())[16:], np.uint8
    )
    np.save(folder / "digits.npy", np.tile(pixels.reshape(-1, 28, 28), (times, 1, 1)))
    return {"task.train": str(folder / "digits.npy"), "task.valid_size": 0, "eval.best": "train_loss"}


def spectrogram(folder: Path, times: int) -> Settings:
    with zipfile.ZipFile(DATA / "eeg/bonn.zip") as archive:
        for copy in range(times):
            archive.extractall(folder / f"eeg/{copy}")
    return {"task.train": str(folder / "eeg"), "task.valid_size": 0, "task.test_size": 0}


def measure(recipe: str, folder: Path, settings: Settings) -> tuple[float, float, float]:
    from onward.trainer.config.train_config import config_from_name
    from onward.trainer.config.trees import nested
    from onward.trainer.trainer import Trainer

    os.environ["ONWARD_CACHE"] = str(folder / "cache")
    quiet = {
        "dir": str(folder / "run"),
        "steps": STEPS,
        "eval.best": "loss",
        "samples": {"every": None, "at": []},
    }
    job = config_from_name(str(EXAMPLES / f"{recipe}.yaml"), nested(quiet | settings))
    began = now()
    trainer = Trainer(job)
    prepared = now() - began
    with timing_steps(FIRST, STEPS) as times:
        trainer.train(False, began)
    return prepared, (times[1] - times[0]) / (STEPS - FIRST) * 1e3, peak_megabytes()


def once(make: Callable[[Path, int], Settings], times: int) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as folder:
        work = partial(measure, make.__name__, Path(folder), make(Path(folder), times))
        return in_turn({"": work}, 1)[""][0]


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| | seconds to prepare | ms a step | peak MB |\n|---|---|---|---|")
    for make in (classify, gpt, ehr, translate, glow, spectrogram):
        pairs = zip(once(make, 1), once(make, 10), (1, 0, 0), strict=True)
        cells = (f"{usual:,.{digits}f} to {tenfold:,.{digits}f}" for usual, tenfold, digits in pairs)
        print(f"| `{make.__name__}` | {' | '.join(cells)} |", flush=True)
