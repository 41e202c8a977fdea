"""Glow on MNIST's digits, killed once, and a pair of flows between the digits and their edges.

ONWARD_DATA=data python benchmarks/glow.py runs digits|edges [KEY=VALUE ...]
"""

import os
import sys
from pathlib import Path

import numpy as np
from scipy import ndimage

from killing import onward, rows, train
from onward.recipes.common.arrays import read_arrays

DIGITS = Path(os.environ.get("ONWARD_DATA", "data"), "mnist/t10k-images-idx3-ubyte.gz")
HELD_OUT = 2000


def digits(root: Path, settings: list[str]) -> None:
    train("glow.yaml", root / "digits", "checkpoint.every=500", *settings, kills=[1000])
    print(rows(root / "digits", "valid")[-1])


def edges(root: Path, settings: list[str]) -> None:
    (images,) = read_arrays(DIGITS).values()
    outlines = ndimage.morphological_gradient(images, size=(1, 3, 3))
    root.mkdir(parents=True, exist_ok=True)
    np.save(root / "a.npy", images), np.save(root / "b.npy", outlines)
    pair = [
        f"task.train=[{root / 'a.npy'},{root / 'b.npy'}]",
        "task.mode=paired",
        "task.depth=3",
        "task.logit=0.05",
    ]
    pair += ["task.latent_loss=all", "task.latent_weight=10", "epochs=4"]
    train("glow.yaml", root / "edges", *pair, *settings)
    print(rows(root / "edges", "valid")[-1])
    for side, given, true in (("a", images, outlines), ("b", outlines, images)):
        np.save(root / "given.npy", given[-HELD_OUT:])
        onward("predict", root / "edges", root / "given.npy", "--out", root / "made.npy", f"task.side={side}")
        guesses = {
            "made": np.load(root / "made.npy")[:, 0],
            "input": given[-HELD_OUT:],
            "median": np.median(true[:-HELD_OUT], 0),
        }
        errors = {
            name: np.abs(guess - true[-HELD_OUT:].astype(float)).mean() for name, guess in guesses.items()
        }
        print(f"from {side}, mean error a pixel:", *(f"{name} {error:.1f}" for name, error in errors.items()))


if __name__ == "__main__":
    {"digits": digits, "edges": edges}[sys.argv[2]](Path(sys.argv[1]), sys.argv[3:])
