"""The `gpt` recipe on Story Cloze (killed twice), SST-2, RTE and Shakespeare.

ONWARD_DATA=data python benchmarks/gpt.py runs story-cloze|sst2|rte|shakespeare [KEY=VALUE ...]
"""

import sys
from pathlib import Path

from killing import rows, train

RUNS = {
    "story-cloze": ("gpt-story-cloze.yaml", ["checkpoint.every=20"], (20, 80)),
    "sst2": ("gpt-sst2.yaml", [], ()),
    "rte": ("gpt-rte.yaml", [], ()),
    "shakespeare": ("gpt.yaml", [], ()),
}

if __name__ == "__main__":
    root, name, *given = sys.argv[1:]
    config, settings, kills = RUNS[name]
    train(config, Path(root, name), *settings, *given, kills=kills)
    print(*rows(Path(root, name), "valid"), *rows(Path(root, name), "test"), sep="\n")
