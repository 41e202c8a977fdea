"""DistilBERT on GoEmotions: examples a second beside the Hugging Face Trainer, and the F1 that each reaches.

python benchmarks/speed/distilbert.py [STEPS]

All use the loss, the rate and the schedule of examples/classify.yaml, and the same tokens. Speed is taken in
short turns. Then each trains for STEPS, by default an epoch, and is scored. 0 leaves that out.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from measuring import EXAMPLES, device, in_turn, print_table, timing_steps

ROUNDS, BATCH = 3, 32
TURN = 51  # steps. The Trainer sorts 50 batches by length at a time, and takes them longest first.
UNSORTED_TURN, EPOCH = 9, 1357
CONFIG = str(EXAMPLES / "classify.yaml")


def with_onward(folder: str, steps: int, is_scored: bool, **settings: Any) -> float | None:
    import onward

    given = {"task.valid": None, "eval.best": "loss"} | ({} if is_scored else {"task.test": None})
    result = onward.train(CONFIG, dir=folder, steps=steps, **given | settings)
    return result.scores["test"]["f1_macro"] if is_scored else None


def with_trainer(folder: str, steps: int, is_scored: bool, **options: Any) -> float | None:
    import transformers

    from onward.recipes.classify import losses
    from onward.trainer.config.train_config import config_from_command

    task = config_from_command(CONFIG, []).task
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
        max_steps=steps,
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


def measure(train: Callable[..., float | None], steps: int, is_scored: bool) -> tuple[float, float | None]:
    """Onward's first save, which the Trainer does not make, falls in the timed steps."""
    with tempfile.TemporaryDirectory() as folder, timing_steps(1, steps) as times:
        score = train(f"{folder}/run", steps, is_scored)
    return (steps - 1) * BATCH / (times[1] - times[0]), score


def main(steps: int) -> None:
    from onward.trainer.devices import fastest_precision

    has_bf16 = fastest_precision(torch.device(device())) == "bf16"
    tuned = {"bf16": has_bf16, "train_sampling_strategy": "group_by_length", "optim": "adamw_torch_fused"}
    runners = {"Trainer, tuned": partial(with_trainer, **tuned), "Onward": with_onward}
    if device() == "cuda":
        runners["Onward, deterministic=false"] = partial(with_onward, deterministic=False)
    turns = {name: partial(measure, train, TURN, False) for name, train in runners.items()}
    turns["Trainer, defaults"] = partial(measure, with_trainer, UNSORTED_TURN, False)
    speeds = {name: [speed for speed, _ in own] for name, own in in_turn(turns, ROUNDS).items()}
    print_table(speeds, "examples a second", "Trainer, tuned", 1)
    for name in ("Trainer, tuned", "Onward") if steps else ():
        ((speed, score),) = in_turn({name: partial(measure, runners[name], steps, True)}, 1)[name]
        print(f"{name}: test macro F1 {score:.3f} after {steps:,} steps, at {speed:.1f} a second", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else EPOCH)
