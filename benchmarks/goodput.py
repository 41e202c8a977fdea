"""How much time the same SIGKILLs cost Onward, the Hugging Face Trainer and Lightning.

python benchmarks/goodput.py [KILLS [MEAN_SECONDS]]

Each trains one MLP with 302 MB of state on one thread, on rows with random noise: at its default interval
between saves, and at Young's interval for the cost of its own save. Each start is killed at the same drawn
time after its first step begins, and start-up is reported apart. Useful time is that of the steps that last,
each counted as at most the start's median. A resume is exact if the steps that it does again have the losses
that they had. When a restart fails, its newest checkpoint is removed, as an operator would.
"""

import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

WIDTH, LAYERS, ROWS, BATCH = 1024, 24, 100_000, 16
TRAINERS = {"onward": "Onward", "hugging_face": "Hugging Face Trainer", "lightning": "Lightning"}
CALIBRATION_STEPS, CALIBRATION_SECONDS = 15, 15


class Mark(NamedTuple):
    """A step's beginning."""

    time: float
    step: int
    loss: str


def parts(folder: Path) -> tuple[Any, Any, Any]:
    """Give the model, the data, and the loss, which notes each step with one unbuffered write."""
    import torch

    class Rows(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return ROWS

        def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
            return {"rows": torch.randn(WIDTH) + index / ROWS}

    marks = os.open(folder / "marks", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def loss(model: Any, rows: torch.Tensor, step: int) -> torch.Tensor:
        began, hidden = time.time(), rows
        for layer in model:
            hidden = hidden + layer(hidden).tanh() / LAYERS
        value = hidden.square().mean()
        os.write(marks, f"{began} {step} {value.item()!r}\n".encode())
        return value

    torch.set_num_threads(1)
    torch.manual_seed(0)
    return torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)), Rows(), loss


def onward(folder: Path, every: int) -> None:
    import torch

    from onward import Run

    model, data, loss = parts(folder)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    run = Run(folder / "run", model=model, optimizer=optimizer, save_every=every or None)
    for batch in run.batches(torch.utils.data.DataLoader(data, BATCH, shuffle=True), epochs=1):
        loss(model, batch["rows"], run.step).backward()
        optimizer.step()
        optimizer.zero_grad()


def hugging_face(folder: Path, every: int) -> None:
    import transformers

    model, data, loss = parts(folder)

    class Trainer(transformers.Trainer):
        def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Any:
            return loss(model, inputs["rows"], self.state.global_step)

    saving = {"save_steps": every, "save_total_limit": 3} if every else {}
    options = {"remove_unused_columns": False, "disable_tqdm": True, "max_grad_norm": 0, **saving}
    arguments = transformers.TrainingArguments(folder / "run", per_device_train_batch_size=BATCH, **options)
    can_resume = any((folder / "run").glob("checkpoint-*"))
    Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=can_resume)


def lightning(folder: Path, every: int) -> None:
    import torch
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    model, data, loss = parts(folder)

    class Module(LightningModule):
        def training_step(self, batch: Any) -> Any:
            return loss(self.model, batch["rows"], self.global_step)

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)

    module = Module()
    module.model = model
    saving = ModelCheckpoint(folder / "run", every_n_train_steps=every or None)
    trainer = Trainer(max_epochs=1, callbacks=[saving], logger=False, enable_progress_bar=False)
    newest = max((folder / "run").glob("*.ckpt"), key=os.path.getmtime, default=None)
    trainer.fit(module, torch.utils.data.DataLoader(data, BATCH, shuffle=True), ckpt_path=newest)


def marks_in(folder: Path) -> list[Mark]:
    lines = (folder / "marks").read_text().splitlines() if (folder / "marks").exists() else []
    return [Mark(float(at), int(step), loss) for at, step, loss in map(str.split, lines)]


def live(trainer: str, folder: Path, every: int, seconds: float) -> tuple[list[Mark], float]:
    """Start and kill. Give the steps, or none if the start has failed, and the seconds of start-up."""
    (folder / "marks").unlink(missing_ok=True)
    began, command = time.time(), [sys.executable, __file__, trainer, str(folder), str(every)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not marks_in(folder):
            time.sleep(0.05)
        if process.poll() is not None:
            return [], time.time() - began
        time.sleep(max(0.0, marks_in(folder)[0].time + seconds - time.time()))
        process.kill()
    return marks_in(folder), marks_in(folder)[0].time - began


def durations(marks: list[Mark]) -> list[float]:
    return [after.time - before.time for before, after in pairwise(marks)]


def youngs_steps(trainer: str, mean_life: float) -> tuple[int, float]:
    with tempfile.TemporaryDirectory() as scratch:
        marks, _ = live(trainer, Path(scratch), CALIBRATION_STEPS, CALIBRATION_SECONDS)
    steps = durations(marks)[CALIBRATION_STEPS - 2 :]
    usual, saves = statistics.median(steps), len(steps) // CALIBRATION_STEPS
    cost = max(0.01, (sum(steps[: saves * CALIBRATION_STEPS]) - usual * saves * CALIBRATION_STEPS) / saves)
    return max(1, round(math.sqrt(2 * cost * mean_life) / usual)), cost


def measure(trainer: str, every: int, lives: list[float]) -> list[str]:
    """The last life only shows where the last kill has left the run."""
    useful: dict[int, float] = {}
    losses: dict[int, str] = {}
    failed, start_ups, again = 0, [], []
    with tempfile.TemporaryDirectory() as scratch:
        for seconds in [*lives, 0.5]:
            while not (started := live(trainer, folder := Path(scratch), every, seconds))[0]:
                failed += 1
                newest = max((folder / "run").iterdir(), key=os.path.getmtime)
                shutil.rmtree(newest) if newest.is_dir() else newest.unlink()
            marks, start_up = started
            start_ups.append(start_up)
            useful = lasting = {step: each for step, each in useful.items() if step < marks[0].step}
            again += [
                losses[mark.step] == mark.loss for mark in marks if mark.step in losses and marks[0].step
            ]
            losses |= {mark.step: mark.loss for mark in marks}
            usual = statistics.median(durations(marks) or [0])
            useful = useful | {m.step: min(d, usual) for m, d in zip(marks, durations(marks), strict=False)}
    share = sum(lasting.values()) / sum(lives)
    exact = "never resumed" if not again else "yes" if all(again) else "no"
    lost = f"{(1 - share) * sum(lives):.1f}"
    return [f"{share:.1%}", lost, f"{statistics.median(start_ups):.1f}", str(failed), exact]


def main(kills: int = 5, mean_life: int = 24) -> None:
    chance = random.Random(0)
    lives = [1 + chance.expovariate(1 / (mean_life - 1)) for _ in range(kills)]
    print(f"Killed after {', '.join(f'{each:.0f}' for each in lives)} s.\n")
    print("| | interval | useful time | lost, s | a start-up, s | restarts that failed | exact |")
    print("|---" * 7 + "|", flush=True)
    for trainer, name in TRAINERS.items():
        best, cost = youngs_steps(trainer, statistics.mean(lives))
        for every, title in ((0, "default"), (best, f"{best} steps, for a save of {cost:.2f} s")):
            print("", name, title, *measure(trainer, every, lives), "", sep=" | ", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in TRAINERS:
        globals()[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main(*map(int, sys.argv[1:]))
