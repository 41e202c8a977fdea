"""`parallel=fsdp` beside plain FSDP2: the time of a step, and each process's peak memory.

Both train GPT-2 with clipping and fused AdamW, one micro-batch in each process. Plain FSDP2 is built on
`meta`, and saves and exports as torch's tutorial does, with torch.distributed.checkpoint. A peak covers
start-up, the steps and a save. Onward's restart and export are measured as well.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from measuring import device, peak_megabytes, print_table, timing_steps

import onward

# Width, blocks, tokens in a micro-batch, processes, and the first and the last timed step.
SIZES = {"time": (512, 6, 256, 2, 2, 8), "memory": (1024, 14, 32, 4, 1, 2)}
ROUNDS, VOCABULARY = 3, 8192


@dataclass
class Gpt2(onward.Task):
    width: int
    blocks: int
    tokens: int

    def model(self) -> Any:
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"n_embd": self.width, "n_layer": self.blocks, "n_head": 8, "n_positions": self.tokens}
        return GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes))

    def data(self, split: str) -> Any:
        ids = torch.randint(VOCABULARY, (64, self.tokens), generator=torch.Generator().manual_seed(0))
        return ids if split == "train" else None

    def loss(self, model: Any, ids: Any) -> Any:
        logits = model(ids, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def with_onward(task: Gpt2, folder: str, steps: int) -> None:
    processes = int(os.environ["WORLD_SIZE"])
    settings = {"batch_size": processes, "optimizer": {"clip": 1.0}, "precision": "fp32", "threads": 1}
    onward.train(task, dir=folder, steps=steps, parallel="fsdp", checkpoint={"every": 1000}, **settings)


def with_plain_fsdp2(task: Gpt2, folder: str, steps: int) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group()
    with torch.device("meta"):
        model = task.model()
    for module in (*model.transformer.h, model):
        fully_shard(module)
    model.to_empty(device=device())
    for parameter in model.parameters():
        parameter.detach().to_local().normal_(std=0.02)
    optimizer, rows = torch.optim.AdamW(model.parameters(), fused=True), task.data("train").to(device())
    for step in range(steps):
        task.loss(model, rows[step * dist.get_world_size() + dist.get_rank()][None]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
    dist.destroy_process_group()


def work(contender: str, size: str, folder: str, more_steps: str) -> None:
    *shape, _, first, last = SIZES[size]
    with timing_steps(first, last) as times:
        if contender == "export":
            from onward.inference.export import export_run

            export_run(folder, f"{folder}-export", "last")
        else:
            globals()[contender](Gpt2(*shape), folder, last + int(more_steps))
    milliseconds = 1000 * (times[-1] - times[0]) / (last - first) if times else 0
    report = {"milliseconds": milliseconds, "megabytes": peak_megabytes()}
    Path(f"{folder}.{os.environ['RANK']}.json").write_text(json.dumps(report))


def measured(contender: str, size: str, folder: str, more_steps: int = 0) -> list[dict[str, float]]:
    processes = 1 if contender == "export" else SIZES[size][3]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={processes}",
    ]
    command = [*launcher, __file__, "work", contender, size, folder, str(more_steps)]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(done.stderr)
    return [json.loads(Path(f"{folder}.{rank}.json").read_text()) for rank in range(processes)]


def time_steps() -> None:
    results: dict[str, list[float]] = {"plain FSDP2": [], "Onward": []}
    for _ in range(ROUNDS):
        for name, contender in zip(results, ("with_plain_fsdp2", "with_onward"), strict=True):
            with tempfile.TemporaryDirectory() as scratch:
                results[name].append(measured(contender, "time", f"{scratch}/run")[0]["milliseconds"])
    print_table(results, "ms a step", "plain FSDP2")


def measure_memory() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        peaks = {
            "plain FSDP2": measured("with_plain_fsdp2", "memory", f"{scratch}/plain"),
            "Onward": measured("with_onward", "memory", f"{scratch}/run"),
            "Onward, a restart": measured("with_onward", "memory", f"{scratch}/run", more_steps=2),
            "Onward, the export": measured("export", "memory", f"{scratch}/run"),
        }
        newest = max(Path(scratch).glob("run/checkpoints/*"))
        print(f"The state is {sum(file.stat().st_size for file in newest.iterdir()) / 1e6:,.0f} MB.\n")
    base = max(each["megabytes"] for each in peaks["plain FSDP2"])
    print("| | peak MB in each process | the largest, times plain FSDP2's |\n|---|---|---|")
    for name, processes in peaks.items():
        values = [each["megabytes"] for each in processes]
        print(f"| {name} | {', '.join(f'{value:,.0f}' for value in values)} | {max(values) / base:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        work(*sys.argv[2:])
    else:
        for part in sys.argv[1:] or SIZES:
            {"time": time_steps, "memory": measure_memory}[part]()
