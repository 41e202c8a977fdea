"""A step of DistilBERT in the Hugging Face Trainer, with and without `onward.attach`.

python benchmarks/speed/attached_huggingface.py [ROUNDS]

The two take turns, each in a process of its own, on random tokens. A turn is timed after its first steps,
which in an attached run share the machine with the first save and are recorded as its witness. Neither
saves in the timed steps.
"""

import os
import sys
import tempfile
from functools import partial

from measuring import device, in_turn, print_table, timing_steps

MODEL, ROUNDS, BATCH, TOKENS = "distilbert/distilbert-base-uncased", 4, 8, 32
UNTIMED, TIMED = 5, 12  # steps


def milliseconds(is_attached: bool) -> float:
    import torch
    import transformers

    import onward

    transformers.set_seed(0)
    steps = UNTIMED + TIMED
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    data = [
        {"input_ids": torch.randint(1000, 9000, (TOKENS,)), "labels": n % 2} for n in range(steps * BATCH)
    ]
    with tempfile.TemporaryDirectory() as folder, timing_steps(UNTIMED, steps) as times:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=device() == "cpu",
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        if is_attached:
            onward.attach(trainer, os.path.join(folder, "run"), save_every=10 * steps)
        trainer.train()
    return (times[1] - times[0]) / TIMED * 1000


def main(rounds: int) -> None:
    contenders = {"Trainer": partial(milliseconds, False), "Trainer, attached": partial(milliseconds, True)}
    print_table(in_turn(contenders, rounds), "ms a step", "Trainer")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else ROUNDS)
