"""Step time of a tiny MLP, where all that counts is the runner's own work.

All take batches of 64 in a shuffled order, step a fused AdamW on one thread, and write the loss to a file
every 10 steps. Progress bars are off. The data is a TensorDataset, or is read row by row: from a list, or
from a class of the user's own.
"""

import importlib.util
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from measuring import device, in_turn, print_table, timing_steps
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, TensorDataset

# Onward works out the order for 512 of these batches at once, so the timed steps hold exactly one such block.
ROUNDS, STEPS, WARM_UP, BATCH, LOG_EVERY = 25, 1024, 512, 64, 10


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


def bare_loop(data: Any, folder: str) -> None:
    optimizer, where = adamw(model := mlp().to(device())), device()
    with open(f"{folder}/log", "w") as log:
        for step, (inputs, labels) in enumerate(DataLoader(data, BATCH, shuffle=True), start=1):
            loss = cross_entropy(model(inputs.to(where)), labels.to(where))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if not step % LOG_EVERY:
                print(json.dumps({"step": step, "loss": loss.item()}), file=log)


def own_loop(data: Any, folder: str) -> None:
    import onward

    optimizer, where = adamw(model := mlp().to(device())), device()
    with onward.Run(folder, model=model, optimizer=optimizer, log_every=LOG_EVERY) as run:
        for inputs, labels in run.batches(data, BATCH, epochs=1):
            loss = cross_entropy(model(inputs.to(where)), labels.to(where))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)


def trainer(data: Any, folder: str, **settings: Any) -> None:
    import onward

    class Tiny(onward.Task):
        def model(self) -> nn.Module:
            return mlp()

        def data(self, split: str) -> Any:
            return data if split == "train" else None

        def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
            return cross_entropy(model(batch[0]), batch[1])

    onward.train(Tiny(), dir=folder, epochs=1, batch_size=BATCH, log={"every": LOG_EVERY}, **settings)


def lightning(data: Any, folder: str) -> None:
    import lightning

    class Tiny(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = mlp()

        def training_step(self, batch: Any) -> torch.Tensor:
            self.log("loss", loss := cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return adamw(self)

    logger = lightning.pytorch.loggers.CSVLogger(folder)
    runner = lightning.Trainer(
        max_epochs=1, logger=logger, log_every_n_steps=LOG_EVERY, enable_progress_bar=False
    )
    runner.fit(Tiny(), DataLoader(data, BATCH, shuffle=True))


def hugging_face(data: Any, folder: str) -> None:
    from transformers import Trainer, TrainingArguments

    class Tiny(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = mlp()

        def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": cross_entropy(self.net(inputs), labels)}

    def collate(rows: list[Any]) -> dict[str, torch.Tensor]:
        return dict(zip(("inputs", "labels"), torch.utils.data.default_collate(rows), strict=True))

    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        logging_steps=LOG_EVERY,
        max_grad_norm=0,
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
        optim="adamw_torch_fused",
    )
    Trainer(Tiny(), arguments, collate, data).train()


def accelerate(data: Any, folder: str) -> None:
    from accelerate import Accelerator

    runner = Accelerator(log_with="tensorboard", project_dir=folder)
    runner.init_trackers("run")
    model = mlp().to(runner.device)
    model, optimizer, loader = runner.prepare(model, adamw(model), DataLoader(data, BATCH, shuffle=True))
    for step, (inputs, labels) in enumerate(loader, start=1):
        optimizer.zero_grad()
        runner.backward(loss := cross_entropy(model(inputs), labels))
        optimizer.step()
        if not step % LOG_EVERY:
            runner.log({"loss": loss.item()}, step)
    runner.end_training()


def ignite(data: Any, folder: str) -> None:
    from ignite.engine import Events, create_supervised_trainer
    from ignite.handlers import TensorboardLogger

    model = mlp().to(device())
    engine = create_supervised_trainer(model, adamw(model), cross_entropy, device())
    with TensorboardLogger(folder) as logger:
        moment = Events.ITERATION_COMPLETED(every=LOG_EVERY)
        logger.attach_output_handler(
            engine, moment, tag="train", output_transform=lambda loss: {"loss": loss}
        )
        engine.run(DataLoader(data, BATCH, shuffle=True))


class Rows(Dataset):
    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index]


def microseconds(train: Callable[[Any, str], None], kind: str) -> float:
    torch.set_num_threads(1)
    rows: Any = TensorDataset(torch.randn(STEPS * BATCH, 64), torch.randint(10, (STEPS * BATCH,)))
    if kind != "tensors":
        rows = list(zip(*(tensor.unbind() for tensor in rows.tensors), strict=True))
        rows = rows if kind == "a list" else Rows(rows)
    with tempfile.TemporaryDirectory() as folder, timing_steps(WARM_UP, STEPS) as times:
        train(rows, folder)
    return (times[1] - times[0]) / (STEPS - WARM_UP) * 1e6


if __name__ == "__main__":
    runners = {"the bare loop": bare_loop, "Onward, own loop": own_loop, "Onward, trainer": trainer}
    if device() == "cuda":
        runners["Onward, trainer, deterministic=false"] = partial(trainer, deterministic=False)
        runners["Onward, trainer, compile=true"] = partial(trainer, compile=True)
    peers = {"ignite": ignite, "accelerate": accelerate, "transformers": hugging_face, "lightning": lightning}
    runners |= {name: train for name, train in peers.items() if importlib.util.find_spec(name)}
    for kind in ("tensors", "a list", "a class"):
        contenders = {name: partial(microseconds, train, kind) for name, train in runners.items()}
        results = in_turn(contenders, int(sys.argv[1]) if sys.argv[1:] else ROUNDS)
        print_table(results, f"\u00b5s a step, from {kind}", "the bare loop")
