"""A Hugging Face Trainer, made to resume exactly by one line. Kill it at any moment and start it again.

python examples/huggingface.py [RUN_FOLDER]
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import onward


class Counting(torch.utils.data.Dataset):
    """Counts up from a random digit."""

    def __len__(self) -> int:
        return 512

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        digits = (torch.randint(10, ()) + torch.arange(8)) % 10
        return {"input_ids": digits, "labels": digits}


def main(folder: str = "runs/huggingface") -> None:
    set_seed(0)
    config = GPT2Config(vocab_size=10, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    arguments = TrainingArguments(
        f"{folder}-output", learning_rate=0.01, num_train_epochs=1, logging_steps=16
    )
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=Counting())

    onward.attach(trainer, folder, save_every=20)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
