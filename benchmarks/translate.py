"""Trains on Multi30k with three SIGKILLs, then scores the best and the averaged weights, and attacks.

ONWARD_DATA=data python benchmarks/translate.py runs/multi30k [KEY=VALUE ...]
"""

import json
import sys
from pathlib import Path

from killing import onward, rows, train

KILLS = (300, 1200, 2100)


def main(root: Path, settings: list[str]) -> None:
    run, mean = root / "run", root / "mean"
    train("translate.yaml", run, *settings, kills=KILLS)
    print("best", rows(run, "test")[0])
    print(onward("average", run, "--last", 3, "--out", mean))
    print("mean", json.loads(onward("eval", mean, "--split", "test", "--json")))
    for name in ("brute_force", "random"):
        print(
            name, json.loads(onward("eval", run, "--json", "task.attack=true", f"task.adversary.name={name}"))
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
