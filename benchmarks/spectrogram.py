"""Pre-trains on the Bonn EEG, then fine-tunes on its five classes: from that run, frozen, and from scratch.

ONWARD_DATA=data python benchmarks/spectrogram.py runs/bonn [KEY=VALUE ...]
"""

import sys
from pathlib import Path

import yaml

from killing import EXAMPLES, rows, train
from onward.recipes.spectrogram.settings import Design

SHOWN = ("recording_accuracy", "accuracy", "recording_roc_auc/E_S", "roc_auc/E_S")


def main(root: Path, settings: list[str]) -> None:
    train("spectrogram.yaml", root / "pretrained", *settings)
    print(rows(root / "pretrained", "test")[0], flush=True)
    task = yaml.safe_load((EXAMPLES / "spectrogram.yaml").read_text())["task"]
    design = [f"task.{key}={value}" for key, value in task.items() if key in Design.model_fields]
    starts = {
        "fine-tuned": [f"task.pretrained={root / 'pretrained'}"],
        "frozen": [f"task.pretrained={root / 'pretrained'}", "freeze=backbone"],
        "from-scratch": ["task.pretrained=null", *design],
    }
    for name, start in starts.items():
        train("spectrogram-bonn.yaml", root / name, *start, *settings)
        (scores,) = rows(root / name, "test")
        print(name, *(f"{key} {scores[key]:.3f}" for key in SHOWN), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
