"""LoRA on chats beside TRL's SFTTrainer: the same targets and loss, tokens a second, and peak memory.

Both train SmolLM2-135M-Instruct in fp32 on one thread, with rank 16 on all linear layers, batches of 8 chats
of like length and a fused AdamW. TRL is tuned: no gradient checkpointing, no logging and no saving. The
chats are Multi30k's pairs as instructions, and the second of two epochs is timed by the process's CPU time.
They all begin with the template's system prompt, so a second set gives each a beginning of its own.

With `kills`, a run is killed twice, moved from one process to two, and its adapter compared with its twin's.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from measuring import DATA, in_turn, peak_megabytes, print_table, timing_steps

MODEL, CHATS, BATCH, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 8, 2
STEPS = CHATS // BATCH


def write_chats(path: Path, begin_alike: bool) -> Path:
    with (
        gzip.open(DATA / "multi30k/train.de.gz", "rt") as de,
        gzip.open(DATA / "multi30k/train.en.gz", "rt") as en,
    ):
        pairs = [(a.strip(), b.strip()) for a, b in islice(zip(de, en, strict=True), CHATS)]
    with open(path, "w") as file:
        for number, (german, english) in enumerate(pairs):
            turns = [("system", f"{number}.")] * (not begin_alike)
            turns += [("user", f"Translate to English: {german}"), ("assistant", english)]
            print(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}), file=file)
    return path


def trl_trainer(path: Path, folder: str) -> Any:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    tuned = {"gradient_checkpointing": False, "train_sampling_strategy": "group_by_length", "bf16": False}
    quiet = {"logging_strategy": "no", "save_strategy": "no", "disable_tqdm": True, "report_to": []}
    job = {"num_train_epochs": 2, "per_device_train_batch_size": BATCH, "assistant_only_loss": True}
    return SFTTrainer(
        MODEL,
        SFTConfig(
            folder, model_init_kwargs={"dtype": torch.float32}, learning_rate=2e-4, **tuned | quiet | job
        ),
        train_dataset=Dataset.from_list(list(map(json.loads, path.read_text().splitlines()))),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )


def timed(contender: str, path: Path) -> tuple[float, float]:
    import torch

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, timing_steps(STEPS, 2 * STEPS, time.process_time) as times:
        if contender == "TRL":
            trl_trainer(path, folder).train()
        else:
            import onward

            task = {"mode": "chat", "model": MODEL, "train": path, "lora": True, "valid_size": 0}
            onward.train("gpt", task=task, dir=f"{folder}/run", epochs=2, batch_size=BATCH, precision="fp32")
    return times[1] - times[0], peak_megabytes()


def agreement(path: Path) -> tuple[int, str]:
    """Count the tokens, and compare the targets of every chat and the loss of one batch."""
    import torch

    from onward.recipes.gpt import Gpt

    task = Gpt(path, mode="chat", pretrained=MODEL, lora=True, valid_size=0)
    ours = [task.data("train")[number] for number in range(CHATS)]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        trainer = trl_trainer(path, folder)
        theirs = [trainer.data_collator([row]) for row in trainer.train_dataset]
        same = sum(
            (tokens.tolist(), is_target.tolist())
            == (b["input_ids"][0].tolist(), (b["labels"][0] != -100).tolist())
            for (tokens, is_target), b in zip(ours, theirs, strict=True)
        )
        expected = trainer.compute_loss(
            trainer.model, trainer.data_collator(list(trainer.train_dataset)[:BATCH])
        )
        batch = task.collate(ours[:BATCH])
        loss = task.loss(task.model(), batch).terms["loss"] / task.counts(batch)["loss"]
    report = f"{same} of {CHATS} chats have TRL's tokens and targets. A batch's loss is {loss:.7f}, and TRL's"
    return sum(len(tokens) for tokens, _ in ours), f"{report} {expected:.7f}."


def compare(scratch: Path) -> None:
    for begin_alike in (True, False):
        path = write_chats(scratch / f"{begin_alike}.jsonl", begin_alike)
        ((tokens, report),) = in_turn({"": partial(agreement, path)}, 1)[""]
        print(f"Chats that begin {'alike' if begin_alike else 'differently'}: {tokens:,} tokens. {report}\n")
        results = in_turn(
            {name: partial(timed, name, path) for name in ("TRL", "Onward")}, ROUNDS, fresh=True
        )
        print_table({n: [tokens / s for s, _ in r] for n, r in results.items()}, "tokens a second", "TRL")
        print_table({n: [peak for _, peak in r] for n, r in results.items()}, "peak MB", "TRL")


def kills(scratch: Path) -> None:
    sys.path.append(str(Path(__file__).parents[1]))
    from killing import ONWARD, checkpoint, onward, wait_for

    task = f"task.mode=chat task.model={MODEL} task.lora.dropout=0.1 task.valid_size=0".split()
    task += [f"task.train={write_chats(scratch / 'chats.jsonl', True)}"]
    train = ["train", "gpt", *task, "steps=8", "batch_size=4", "slices=2", "threads=1", "checkpoint.every=2"]
    onward(*train, f"dir={scratch}/twin")
    for step in (2, 4):
        wait_for(process := subprocess.Popen([*ONWARD, *train, f"dir={scratch}/run"]), scratch / "run", step)
        process.kill()
        print(f"Killed after step {step}, with status {process.wait()}.")
    two = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        "-m",
        "onward",
    ]
    subprocess.run([*two, *train, f"dir={scratch}/run"], check=True)
    for name in ("twin", "run"):
        onward("export", scratch / name, "--out", scratch / f"{name}-adapter")
    twin, run = ((scratch / f"{n}-adapter/adapter_model.safetensors").read_bytes() for n in ("twin", "run"))
    size = sum(file.stat().st_size for file in checkpoint(scratch / "run", 8).iterdir())
    print(f"Equal adapters: {twin == run}. Each has {len(run):,} bytes, and a checkpoint {size:,}.")
    sys.exit(twin != run)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.environ["ONWARD_CACHE"] = f"{directory}/cache"
        (kills if sys.argv[1:] == ["kills"] else compare)(Path(directory))
