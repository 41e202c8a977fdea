"""Every speed benchmark, one after another. `make bench` runs this; leave the machine idle meanwhile.

ONWARD_DATA=data python benchmarks/speed [NAME ...]
"""

import subprocess
import sys
from pathlib import Path

NAMES = (
    "steps",
    "distilbert",
    "attached_huggingface",
    "attached_lightning",
    "saves",
    "discovery",
    "restores",
    "restarts",
    "imports",
    "translation",
    "chats",
    "scaling",
    "sharding",
)

if __name__ == "__main__":
    failed = []
    for name in sys.argv[1:] or NAMES:
        print(f"\n## {name}\n", flush=True)
        failed += [name] * bool(subprocess.call([sys.executable, Path(__file__).with_name(f"{name}.py")]))
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
