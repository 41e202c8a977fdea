"""Counts the bytes that each process reads of a sharded stream, in an epoch and at a resume.

    python benchmarks/streams.py [--rows 1000000] [--kinds jsonl parquet hugging-face hugging-face-resharded]

The bytes are all that Linux has handed the process through read() during the loop.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import torch
from pyarrow import parquet

import onward

KINDS = ["jsonl", "parquet", "hugging-face", "hugging-face-resharded"]
FILES, SLICES, BUFFER, ROW_GROUP, STEPS = 32, 4, 5000, 1000, 1000


def write_files(folder, rows):
    """Write the rows as files of unequal length, each row with 128 random letters."""
    random = np.random.default_rng(0)
    ends = np.cumsum(random.uniform(0.5, 1.5, FILES))
    for number, ids in enumerate(np.split(np.arange(rows), (ends[:-1] / ends[-1] * rows).astype(int))):
        examples = [{"id": n, "text": random.bytes(64).hex()} for n in ids.tolist()]
        (folder / f"{number:02}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in examples))
        parquet.write_table(pa.Table.from_pylist(examples), folder / f"{number:02}.parquet", ROW_GROUP)


def stream_of(kind, folder):
    if not kind.startswith("hugging-face"):
        return onward.stream(f"{folder}/*.{kind}", shuffle_buffer=BUFFER)
    import datasets

    files = {"data_files": f"{folder}/*.parquet", "cache_dir": f"{folder}/cache"}
    stream = datasets.load_dataset("parquet", **files, split="train", streaming=True)
    return (stream.reshard() if kind.endswith("resharded") else stream).shuffle(seed=0, buffer_size=BUFFER)


def features(examples):
    return torch.tensor(
        [[example["id"] % 1000 / 1000, int(example["text"][:2], 16) / 256] for example in examples]
    )


def train(kind, folder, name, batch_size, steps):
    stream = stream_of(kind, folder)
    onward.seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with onward.Run(f"{folder}/{name}", model=model, optimizer=optimizer, threads=1) as run:
        before = psutil.Process().io_counters().read_chars
        for step in run.steps(stream, int(batch_size), slices=SLICES, steps=int(steps), collate=features):
            for batch in step:
                (model(batch) - batch.prod(1, keepdim=True)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        read = psutil.Process().io_counters().read_chars - before
    digest = hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()
    Path(folder, f"{name}.{os.environ.get('RANK', 0)}.result").write_text(json.dumps([read, digest[:12]]))


def launch(processes, kind, folder, name, batch_size, steps):
    """Return the bytes that each process has read, and the digest of the weights."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={processes}"] if processes > 1 else []
    arguments = map(str, [kind, folder, name, batch_size, steps])
    subprocess.run([sys.executable, *launcher, __file__, "--train", *arguments], check=True)
    results = [json.loads((folder / f"{name}.{rank}.result").read_text()) for rank in range(processes)]
    return [read for read, _ in results], results[0][1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--train", nargs=5, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(*options.train)
    with tempfile.TemporaryDirectory() as scratch:
        write_files(folder := Path(scratch), options.rows)
        batch_size = options.rows // STEPS
        for kind in options.kinds:
            total = sum(
                path.stat().st_size for path in folder.glob("*.jsonl" if kind == "jsonl" else "*.parquet")
            )
            buffers = SLICES * BUFFER * total / options.rows
            print(f"{kind}: the files have {total / 1e6:.1f} MB, and the buffers hold {buffers / 1e6:.1f} MB")
            starts = {
                f"an epoch on {n}": (n, f"on{n}", STEPS) for n in ((1, 2, 4) if kind == "jsonl" else ())
            }
            starts["nine tenths on 1"] = 1, "resumed", STEPS * 9 // 10
            starts["a resume and one step"] = 1, "resumed", STEPS * 9 // 10 + 1
            starts |= {"the rest on 2": (2, "resumed", STEPS)} if kind == "jsonl" else {}
            for label, (processes, name, steps) in starts.items():
                read, digest = launch(processes, kind, folder, f"{kind}-{name}", batch_size, steps)
                print(
                    f"  {label:24}{digest}  {', '.join(f'{each / 1e6:.1f}' for each in read)} MB", flush=True
                )


if __name__ == "__main__":
    main()
