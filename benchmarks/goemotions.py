"""Fine-tunes DistilBERT on GoEmotions with five SIGKILLs, beside an undisturbed twin of its first steps.

ONWARD_DATA=data python benchmarks/goemotions.py runs/goemotions
"""

import filecmp
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import killing
from killing import checkpoint, kill_after, wait_for

TWIN_STEPS = 300
KILLS_BESIDE_TWIN = (50, 150, 250)
LATER_KILLS = (1000, 2000)


def start(folder: Path) -> subprocess.Popen[bytes]:
    return killing.start("classify.yaml", folder, ["checkpoint.every=50", "checkpoint.keep=3", "threads=1"])


def compare(killed: Path, twin: Path) -> bool:
    files = ["model.safetensors", "optimizer.safetensors"]
    here, there = checkpoint(killed, TWIN_STEPS), checkpoint(twin, TWIN_STEPS)
    equal_files, _, _ = filecmp.cmpfiles(here, there, files, shallow=False)
    length = json.loads((there / "manifest.json").read_text())["log"]["length"]
    logs = [(folder / "metrics.jsonl").read_bytes()[:length] for folder in (killed, twin)]
    print(f"step {TWIN_STEPS}: byte-equal {equal_files}; {length} bytes of log equal: {logs[0] == logs[1]}")
    return equal_files == files and logs[0] == logs[1]


def main(root: Path) -> None:
    killed, twin = root / "killed", root / "twin"
    began = time.monotonic()
    with ThreadPoolExecutor() as pool:
        twin_done = pool.submit(kill_after, start(twin), twin, TWIN_STEPS)
        for step in KILLS_BESIDE_TWIN:
            kill_after(start(killed), killed, step)
        twin_done.result()
    process = start(killed)
    wait_for(process, killed, TWIN_STEPS)
    is_equal = compare(killed, twin)
    for step in LATER_KILLS:
        kill_after(process, killed, step)
        process = start(killed)
    status = process.wait()
    print(f"{(time.monotonic() - began) / 60:.0f} minutes; last row:")
    print((killed / "metrics.jsonl").read_text().splitlines()[-1])
    sys.exit(status or not is_equal)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
