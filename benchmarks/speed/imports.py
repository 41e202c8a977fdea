"""How long a new interpreter takes to import Onward, and to answer its light commands."""

import tempfile

from measuring import print_table
from restarts import timed

ROUNDS = 7

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run:
        timed("-m", "onward", "train", "digits", "steps=50", f"dir={run}")
        commands = {
            "import torch": ["-c", "import torch"],
            "import onward": ["-c", "import onward"],
            "from onward import Run": ["-c", "from onward import Run"],
            "from onward import train": ["-c", "from onward import train"],
            "onward --help": ["-m", "onward", "--help"],
            "onward status": ["-m", "onward", "status", run],
        }
        rounds = [
            {name: timed(*command)[0] * 1e3 for name, command in commands.items()} for _ in range(ROUNDS)
        ]
    print_table({name: [each[name] for each in rounds] for name in commands}, "ms", "import torch")
