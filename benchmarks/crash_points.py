"""Kills the Hugging Face Trainer and Lightning at each file operation of a save, attached and not.

pip install --no-deps ckpt-chaos==0.1.8
python benchmarks/crash_points.py [huggingface] [lightning]

The jobs, the injector and the verdicts are those of ckpt-chaos. A job saves every 5 of its 30 steps. It dies
before each file operation of the save at step 10, and with each file cut in half, and is then resumed. As in
the package's own figures, one of the points is a control that ends just after the save. The package's runner
cannot add a line to its jobs, so this script forks them.

An attached job saves as before, and Onward saves too, so it has the crash points of both. There the files
that Python's open() writes are cut as well, or none of Onward's would be. Work counts as lost if the job goes
on from before the newest whole checkpoint of the kind that it resumes from. The last column counts the
resumes that were behind any whole checkpoint of the trainer's own, which is written before Onward's.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning
import torch
import transformers
from ckpt_chaos import inject
from ckpt_chaos.invariants import ResumeOutcome, classify
from ckpt_chaos.targets import hf_trainer, lightning_trainer

import onward

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from internals import note_runs, settle

EVERY, CRASHED_SAVE, CRASHED = 5, 10, 137
VERDICTS = ("PASS", "LOST_WORK", "HARD_FAIL", "SILENT_DIVERGENCE")
RUNS = note_runs()


@dataclass(frozen=True)
class Start:
    """Describes one start of a job. With `crash_at`, it ends in the save, or with 0, just after it."""

    folder: Path
    is_attached: bool
    crash_at: int | None = None
    mode: str = "before"
    resumes: bool = False

    @property
    def out(self) -> Path:
        return self.folder / "out"

    def attach(self, trainer: Any) -> None:
        if self.is_attached:
            onward.attach(trainer, self.out / "run", save_every=EVERY)

    def before_step(self, done: int) -> None:
        for run in RUNS:  # so that the file operations come in one order
            settle(run)
        if self.resumes and not (first := self.folder / "first").exists():
            first.write_text(str(done))
        if self.crash_at is not None and done == CRASHED_SAVE:
            os._exit(0)

    def before_save(self, done: int) -> None:
        if self.crash_at is not None and done == CRASHED_SAVE:
            log = str(self.folder / "events")
            inject.arm(str(self.out), self.crash_at or None, self.mode, log, torn_python=self.is_attached)


def huggingface(start: Start) -> torch.nn.Module:
    class Hooks(transformers.TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            start.before_step(state.global_step)

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            start.before_save(state.global_step)

    trainer = hf_trainer.make_trainer(str(start.out), Hooks())
    start.attach(trainer)
    trainer.train(resume_from_checkpoint=start.resumes or None)
    return trainer.model


def with_lightning(start: Start) -> torch.nn.Module:
    class Hooks(lightning.Callback):
        def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
            start.before_step(trainer.global_step)

        def on_train_epoch_end(self, trainer: Any, _: Any) -> None:
            start.before_save(trainer.global_step)

    lightning.seed_everything(0)
    model, trainer = lightning_trainer.Lit(), lightning_trainer.make(str(start.out), Hooks())
    start.attach(trainer)
    trainer.fit(model, lightning_trainer.loader(), ckpt_path="last" if start.resumes else None)
    return model


Job = Callable[[Start], torch.nn.Module]
JOBS: dict[str, Job] = {"huggingface": huggingface, "lightning": with_lightning}


def forked(job: Job, start: Start) -> int | None:
    def work() -> None:
        output = os.open(start.folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for descriptor in (1, 2):
            os.dup2(output, descriptor)
        torch.set_num_threads(1)
        weights = {name: value.tolist() for name, value in job(start).state_dict().items()}
        (start.folder / "weights").write_text(json.dumps(weights))

    start.out.mkdir(parents=True, exist_ok=True)
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    return process.exitcode


def trainers_newest(out: Path, reference: Path) -> int:
    """Give the step of the trainer's newest whole checkpoint. A folder must have the reference's files."""
    steps = [0]
    for path in out.glob("checkpoints/*.ckpt"):
        with suppress(Exception):
            steps.append(torch.load(path)["global_step"])
    for folder in out.glob("checkpoint-*"):
        with suppress(OSError, ValueError):
            if all(_is_like(folder / each.name, each) for each in (reference / folder.name).iterdir()):
                steps.append(int(folder.name.rpartition("-")[2]))
    return max(steps)


def _is_like(path: Path, whole: Path) -> bool:
    if path.suffix == ".json":
        return json.loads(path.read_text()) is not None
    return path.stat().st_size > 0.9 * whole.stat().st_size - 1  # some hold the folder's name


def onwards_newest(out: Path) -> int:
    return max(int(path.parent.name[5:]) for path in out.glob("run/checkpoints/step-*/manifest.json"))


def outcomes(job: Job, is_attached: bool, scratch: Path) -> Iterator[tuple[str, bool]]:
    """Yield each crash point's verdict, and whether the resume was behind the trainer's own checkpoint."""
    whole, listing = Start(scratch / "whole", is_attached), Start(scratch / "listing", is_attached, 0)
    for start in (whole, listing):
        if forked(job, start):
            sys.exit((start.folder / "output").read_text())
    events = [line.split("\t") for line in (listing.folder / "events").read_text().splitlines()]
    points = [(event, "before") for event in events] + [(each, "torn") for each in events if each[3] == "1"]
    for (number, kind, name, _), mode in [(["0", "no crash", "", ""], "before"), *points]:
        start = Start(scratch / f"{number}-{mode}", is_attached, int(number), mode)
        if forked(job, start) != (CRASHED if start.crash_at else 0):
            print(f"  {kind} {name} [{mode}]: did not crash, and is not counted", file=sys.stderr)
            continue
        trainers = trainers_newest(start.out, whole.out)
        newest = onwards_newest(start.out) if is_attached else trainers
        if status := forked(job, Start(start.folder, is_attached, resumes=True)):
            outcome = ResumeOutcome(f"exit status {status}", None, newest, None)
        else:
            differs = len({(each.folder / "weights").read_text() for each in (start, whole)}) > 1
            outcome = ResumeOutcome(None, int((start.folder / "first").read_text()), newest, float(differs))
        print(f"  {kind} {name} [{mode}]: {classify(outcome)}, {outcome.resumed_from_step}", file=sys.stderr)
        yield classify(outcome), not status and outcome.resumed_from_step < trainers


def main(names: list[str]) -> None:
    rows = [f"| | crash points | {' | '.join(VERDICTS)} | behind the trainer's own |", "|---" * 7 + "|"]
    for name in names:
        for is_attached in (False, True):
            with tempfile.TemporaryDirectory() as scratch:
                verdicts, behind = zip(*outcomes(JOBS[name], is_attached, Path(scratch)), strict=True)
            counts = [len(verdicts), *map(Counter(verdicts).__getitem__, VERDICTS), sum(behind)]
            rows.append(f"| {name}{', attached' * is_attached} | {' | '.join(map(str, counts))} |")
    print("\n".join(rows))


if __name__ == "__main__":
    with suppress(ImportError):
        import s3fs  # noqa: F401, which Lightning would import in each start
    main(sys.argv[1:] or list(JOBS))
