"""SmolLM2 under TRL's SFTTrainer with LoRA, killed three times, beside an undisturbed twin.

python benchmarks/attached_chat.py

It passes if the two adapter files, and the two logs, have the same bytes.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 12
KILLS = ["on_substep_end:4", "on_prediction_step:6", "on_optimizer_step:10"]  # with the steps that are done


def train(folder: str, kill: str = "") -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback, set_seed
    from trl import SFTConfig, SFTTrainer

    import onward

    def die(_self: Any, _args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == int(step):
            os.kill(os.getpid(), signal.SIGKILL)

    event, _, step = kill.partition(":")
    turns = [(f"What is {n} plus {3 * n}?", f"That makes {4 * n}.") for n in range(32)]
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in turns]
    set_seed(0)
    trainer = SFTTrainer(
        MODEL,
        SFTConfig(
            f"{folder}-output",
            max_steps=STEPS,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=1e-3,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=6,
            bf16=False,
            disable_tqdm=True,
        ),
        train_dataset=Dataset.from_dict({"messages": chats[:30]}),
        eval_dataset=Dataset.from_dict({"messages": chats[30:]}),
        peft_config=LoraConfig(r=8, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[type("Killer", (TrainerCallback,), {event: die})()] if kill else [],
    )
    onward.attach(trainer, folder, save_every=2)
    trainer.train()
    trainer.save_model()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name, kill in [("twin", ""), *(("killed", each) for each in KILLS), ("killed", "")]:
            status = subprocess.call([sys.executable, __file__, f"{scratch}/{name}", kill])
            if status != (-signal.SIGKILL if kill else 0):
                sys.exit(f"A start of the {name} run ended with status {status}.")
        run = Path(scratch, "killed")
        events = map(json.loads, (run / "events.jsonl").read_text().splitlines())
        print("Started at steps", [event["step"] for event in events if event["event"] == "start"])
        for folder in sorted((run / "checkpoints").iterdir()):
            print(f"{folder.name}: {sum(file.stat().st_size for file in folder.iterdir()) / 1e6:.0f} MB")
        for file in ("{}-output/adapter_model.safetensors", "{}/metrics.jsonl"):
            ours, theirs = (Path(scratch, file.format(name)) for name in ("killed", "twin"))
            if ours.read_bytes() != theirs.read_bytes():
                sys.exit(f"{ours.name} differs from the twin's.")
            print(f"{ours.name} equals the twin's: {ours.stat().st_size:,} bytes")


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else main()
