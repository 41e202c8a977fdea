"""A step of DistilBERT in a Lightning Trainer, with and without `onward.attach`.

python benchmarks/speed/attached_lightning.py [ROUNDS]

The two take turns, each in a process of its own, on random tokens. A turn is timed after its first steps,
which in an attached run share the machine with the first save and are recorded as its witness. Neither
saves in the timed steps. The loss is logged at every step, with a running mean.
"""

import os
import sys
import tempfile
from functools import partial
from typing import Any

from measuring import in_turn, print_table, timing_steps

MODEL, ROUNDS, BATCH, TOKENS = "distilbert/distilbert-base-uncased", 8, 8, 32
UNTIMED, TIMED = 5, 12  # steps


def milliseconds(is_attached: bool) -> float:
    import lightning
    import torch
    import transformers

    import onward

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL).train()

        def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
            loss = self.encoder(input_ids=batch[0], labels=batch[1]).loss
            self.log("loss", loss, on_epoch=True)
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)

    lightning.seed_everything(0)
    steps = UNTIMED + TIMED
    tokens = torch.randint(1000, 9000, (steps * BATCH, TOKENS))
    data = torch.utils.data.TensorDataset(tokens, tokens[:, 0] % 2)
    with tempfile.TemporaryDirectory() as folder, timing_steps(UNTIMED, steps) as times:
        trainer = lightning.Trainer(
            default_root_dir=folder,
            devices=1,
            max_epochs=1,
            log_every_n_steps=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        if is_attached:
            onward.attach(trainer, os.path.join(folder, "run"), save_every=10 * steps)
        trainer.fit(Classifier(), torch.utils.data.DataLoader(data, BATCH, shuffle=True))
    return (times[1] - times[0]) / TIMED * 1000


def main(rounds: int) -> None:
    contenders = {
        "Lightning": partial(milliseconds, False),
        "Lightning, attached": partial(milliseconds, True),
    }
    print_table(in_turn(contenders, rounds), "ms a step", "Lightning")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else ROUNDS)
