"""DistilBERT on GoEmotions: examples a second beside the Hugging Face Trainer, and the F1 that each reaches.

python benchmarks/speed/distilbert.py [EXAMPLES]

All use the loss, the rate and the schedule of examples/classify.yaml, and the same tokens. Speed is taken in
short turns. Then each trains one epoch of the first EXAMPLES comments, unless that is 0, and is scored.
"""

import gzip
import itertools
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from measuring import DATA, EXAMPLES, device, in_turn, print_table, timing_steps

ROUNDS, BATCH = 3, 32
SHORT_TURN = 16 * BATCH
CONFIG = str(EXAMPLES / "classify.yaml")


def with_onward(files: list[str], folder: str, is_scored: bool, **settings: Any) -> float | None:
    import onward

    given = dict(setting.split("=", 1) for setting in files) | ({} if is_scored else {"task.test": None})
    result = onward.train(
        CONFIG, dir=folder, epochs=1, **given | {"task.valid": None, "eval.best": "loss"} | settings
    )
    return result.scores["test"]["f1_macro"] if is_scored else None


def with_trainer(files: list[str], folder: str, is_scored: bool, **options: Any) -> float | None:
    import transformers

    from onward.recipes.classify import losses
    from onward.training.job import job_from_command

    task = job_from_command(CONFIG, files).task
    train, name = list(task.data("train")), task.pretrained
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(task._counts)
    )
    model.classifier.bias.data = losses.log_odds(task._counts, len(train))
    weights = losses.class_weights_on(
        torch.device(device()), task.class_weights, tuple(task._counts.tolist())
    )
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        learning_rate=1e-4,
        weight_decay=0.01,
        warmup_steps=0.06,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=device() == "cpu",
        **options,
    )

    def loss(outputs: Any, labels: torch.Tensor, **_: Any) -> torch.Tensor:
        return losses.example_losses(outputs.logits.float(), labels, weights).mean()

    transformers.Trainer(model, arguments, task.collate, train, compute_loss_func=loss).train()
    if not is_scored:
        return None
    test = sorted(task.data("test"), key=lambda example: len(example["input_ids"]))
    batches = (task.collate(test[start : start + BATCH]) for start in range(0, len(test), BATCH))
    with torch.no_grad():
        outputs = [
            task.loss(model.eval(), {k: v.to(device()) for k, v in b.items()}).outputs for b in batches
        ]
    return task.metrics({key: torch.cat([each[key].cpu() for each in outputs]) for key in outputs[0]})[
        "f1_macro"
    ]


def measure(train: Callable[..., float | None], examples: int, is_scored: bool) -> tuple[float, float | None]:
    with tempfile.TemporaryDirectory() as folder, gzip.open(DATA / "goemotions/train.tsv.gz") as file:
        Path(folder, "train.tsv").write_bytes(b"".join(itertools.islice(file, examples)))
        with timing_steps(1, examples // BATCH) as times:
            score = train([f"task.train={folder}/train.tsv"], f"{folder}/run", is_scored)
    return (examples // BATCH - 1) * BATCH / (times[1] - times[0]), score


def main(examples: int) -> None:
    tuned = {"bf16": True, "train_sampling_strategy": "group_by_length", "optim": "adamw_torch_fused"}
    runners = {
        "Trainer, tuned": partial(with_trainer, **tuned),
        "Onward": with_onward,
        "Trainer, defaults": with_trainer,
    }
    if device() == "cuda":
        runners["Onward, deterministic=false"] = partial(with_onward, deterministic=False)
    turns = in_turn(
        {name: partial(measure, train, SHORT_TURN, False) for name, train in runners.items()}, ROUNDS
    )
    print_table(
        {name: [speed for speed, _ in own] for name, own in turns.items()},
        "examples a second",
        "Trainer, tuned",
        1,
    )
    for name in ("Trainer, tuned", "Onward") if examples else ():
        ((speed, score),) = in_turn({name: partial(measure, runners[name], examples, True)}, 1)[name]
        print(
            f"{name}: test macro F1 {score:.3f} after {examples:,} examples, at {speed:.1f} a second",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 43_392)
