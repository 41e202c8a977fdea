"""Defines the commands. Each imports what it needs when it runs, so that `--help` does not wait for torch."""

import json
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Exit, Option

from onward.errors import OnwardError

What = Annotated[str, Argument(help="A YAML file, a recipe, file.py:Class, module:Class or a run folder.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, such as optimizer.lr=1e-4.")
]
RunFolder = Annotated[str, Argument(metavar="RUN", help="A run folder.")]
Model = Annotated[str, Argument(metavar="RUN", help="A run folder or an export.")]
Which = Annotated[
    str | None,
    Option("--checkpoint", metavar="last|best|N|NAME", help="By default the best, or else the last."),
]
ModelOverrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Settings, such as task.test=new.csv or eval.batch_size=256."),
]
OutFolder = Annotated[str, Option(metavar="DIR", help="A new or empty folder, or an earlier export.")]


def train(
    what: What,
    overrides: Overrides = None,
    accept_changes: Annotated[
        bool, Option("--accept-changes", help="Resume even though settings or data have changed.")
    ] = False,
    multirun: Annotated[
        bool, Option("--multirun", "-m", help="Train every combination of lists such as seed=0,1 in turn.")
    ] = False,
) -> None:
    """Start a run, or resume it."""
    began = time.monotonic()
    from onward.trainer.config.sweeps import Sweep, hinting_at_multirun

    if multirun:
        from onward.tools.grid.grid import Grid

        sweep = Sweep(overrides or [])
        return Grid(began, accept_changes).train(what, sweep)
    from onward.distributed.launch import join
    from onward.trainer.config.train_config import config_from_command
    from onward.trainer.trainer import Trainer

    join()  # first, so that even a mistake in the settings is shown once
    with hinting_at_multirun(overrides or []):
        Trainer(config_from_command(what, overrides or [])).train(accept_changes, began)


def _recipes() -> list[str]:
    from onward.trainer.config.recipe_index import recipe_names

    return recipe_names()


def init(
    recipe: Annotated[str, Argument(help="A recipe, such as digits or classify.", autocompletion=_recipes)],
) -> None:
    """Print a commented config to start from."""
    from onward.trainer.config.lookup import starter_config

    print(starter_config(recipe), end="")


def drill(
    words: Annotated[
        list[str],
        Argument(
            metavar="WHAT [KEY=VALUE]... | -- COMMAND...",
            help="What `onward train` takes, or after -- any command that uses onward.Run.",
        ),
    ],
    kills: Annotated[int, Option(min=1, help="How many times to kill the run.")] = 3,
    processes: Annotated[
        str, Option(metavar="N,N...", help="Start with torchrun, on each number of processes in turn.")
    ] = "",
    seed: Annotated[int, Option(help="Chooses the moments of the kills.")] = 0,
) -> None:
    """Kill a run at random moments, in scratch folders, and prove that it equals an undisturbed one."""
    from onward.tools import drill as tool

    if not re.fullmatch(r"|[1-9][0-9]{0,3}( *, *[1-9][0-9]{0,3})*", processes):
        raise OnwardError(f"--processes is {processes!r}. Give numbers of processes, such as 4,1,3.")
    counts = [int(count) for count in processes.split(",") if count]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the drilled command is ended too
    command = words if "--" in sys.argv else [sys.executable, "-m", "onward", "train", *words]
    if not tool.drill(
        command, max(kills, len(counts) - 1), seed, counts, lambda line: print(line, flush=True)
    ):
        raise Exit(1)


def doctor(
    folder: Annotated[
        str, Argument(metavar="[DIR]", help="Where your runs will lie. Nothing is left in it.")
    ] = ".",
    device: Annotated[str, Option(metavar="auto|cpu|cuda|cuda:N|mps", help="As for training.")] = "auto",
    only: Annotated[
        list[str] | None,
        Option(metavar="folder|kernels|saves|processes|resumes", help="Run only this. May be repeated."),
    ] = None,
    precision: Annotated[
        list[str] | None,
        Option(metavar="fp32|bf16|fp16", help="By default all that the device has. May be repeated."),
    ] = None,
) -> None:
    """Check that runs will resume exactly on this machine, alone or under torchrun. Exits 1 if not."""
    from onward.tools.doctor.doctor import doctor as examine

    if not examine(folder, device, only or (), precision or (), lambda line: print(line, flush=True)):
        raise Exit(1)


def status(
    run: Annotated[str, Argument(metavar="RUN", help="A run folder, or a folder of them.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON alone.")] = False,
    watch: Annotated[bool, Option("--watch", help="Follow it for as long as it is live.")] = False,
) -> None:
    """Show where a run stands, and the command that resumes it."""
    from onward.tools import status as tool

    if watch:
        return tool.watch(run, as_json)
    found = tool.read_status(run)
    print(json.dumps(found, indent=2) if as_json else tool.format_status(found))


def check(run: RunFolder) -> None:
    """Verify every byte of every checkpoint. Exits 1 if one is damaged."""
    from onward.tools.check import check_run

    if not check_run(run, print):
        raise Exit(1)


def diff(a: RunFolder, b: RunFolder) -> None:
    """Compare two runs' settings, metrics and state. Exits 0 if they are the same, else 1."""
    from onward.tools.diff import compare_runs

    comparison = compare_runs(a, b)
    print(comparison)
    if not comparison.is_same:
        raise Exit(1)


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Run folders, or folders of them.")],
    out: Annotated[str, Option(metavar="FILE.html", help="Where to write the page.")] = "report.html",
) -> None:
    """Write one page with the runs' curves, settings, samples and times. It needs no network."""
    from onward.tools.report import write_report

    print(write_report(runs, out))


def replay(
    run: RunFolder,
    step: Annotated[int, Option(min=1, metavar="N", help="The step, counted from 1 as in the log.")],
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[KEY=VALUE]... | -- COMMAND...",
            help="For what has moved, such as task.train=FILE or device=cpu. For your own loop, its command.",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON alone.")] = False,
) -> None:
    """Compute a step again, and show its examples, losses and gradients. Exits 1 if the log disagrees."""
    with _printing_to_standard_error():
        from onward.metrics.jsonl import to_line
        from onward.tools.replay import replay_step

        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the command is ended too
        found = replay_step(run, step, words or [], is_command="--" in sys.argv)
    print(to_line({"confirmed": found.confirmed, **asdict(found)}).decode().strip() if as_json else found)
    if found.confirmed is False:
        raise Exit(1)


def fork(
    run: RunFolder,
    new: Annotated[str, Argument(metavar="NEW", help="A new or empty folder.")],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="Settings, such as optimizer.lr=1e-5 or skip_steps=117."),
    ] = None,
    checkpoint: Annotated[
        str | None,
        Option(metavar="last|best|N|NAME", help="By default the last, or the last before a step to skip."),
    ] = None,
) -> None:
    """Branch a run from one of its checkpoints. `onward train NEW` then trains the branch."""
    from onward.tools.fork import fork_run
    from onward.trainer.config.trees import parse_overrides

    print(fork_run(run, new, checkpoint, parse_overrides(overrides or [])))


def eval(
    run: Model,
    overrides: ModelOverrides = None,
    split: Annotated[str, Option(metavar="valid|test|train", help="The data to score.")] = "valid",
    checkpoint: Which = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON alone.")] = False,
) -> None:
    """Score a trained model on a split of its task's data."""
    with _printing_to_standard_error():
        from onward.distributed.launch import join
        from onward.inference.evaluate import evaluate
        from onward.metrics.jsonl import to_line
        from onward.metrics.progress import format_values
        from onward.trainer.config.trees import parse_overrides

        group = join()  # first, so that even a mistake in the settings is shown once
        row = evaluate(run, split, checkpoint, parse_overrides(overrides or []))
    if group.is_rank_zero and as_json:
        print(to_line(row).decode(), end="")
    elif group.is_rank_zero:
        print(f"checkpoint {row.pop('step')}  {row.pop('split')}  {format_values(row)}")


def predict(
    run: Model,
    source: Annotated[str, Argument(metavar="INPUT", help="A file that the task can read.")],
    out: Annotated[
        str, Option(metavar="FILE", help="Where to write: .csv, .tsv, .jsonl, .txt, .npy or .png.")
    ],
    overrides: ModelOverrides = None,
    checkpoint: Which = None,
) -> None:
    """Write a trained model's predictions for a file, one row for each example, in the same order."""
    from onward.distributed.launch import join
    from onward.inference import predict as tool
    from onward.trainer.config.trees import parse_overrides

    join()
    tool.predict(run, source, out, checkpoint, parse_overrides(overrides or []))


def export(
    run: Model,
    out: OutFolder,
    checkpoint: Which = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Write only these tensors, such as 'encoder.*'. May be repeated."),
    ] = None,
    merge: Annotated[bool, Option("--merge", help="Add a LoRA adapter into its model's weights.")] = False,
) -> None:
    """Write a checkpoint's weights as model.safetensors, with what is needed to load them."""
    from onward.inference.export import export_run

    print(export_run(run, out, checkpoint, only or (), merge))


def average(
    run: Annotated[str, Argument(metavar="RUN", help="A run folder.")],
    out: OutFolder,
    last: Annotated[int | None, Option(min=1, metavar="N", help="The last N that were saved.")] = None,
    best: Annotated[int | None, Option(min=1, metavar="N", help="The N that eval.top keeps.")] = None,
    checkpoint: Annotated[
        list[str] | None, Option(metavar="last|best|N|NAME", help="One to take. Repeat it for each.")
    ] = None,
) -> None:
    """Export the mean of several checkpoints."""
    from onward.inference.export import average_run

    print(average_run(run, out, last, best, checkpoint or ()))


@contextmanager
def _printing_to_standard_error() -> Iterator[None]:
    """Send whatever the task prints to standard error, even from C or a child, to keep the result clean."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


COMMANDS = (
    train,
    init,
    drill,
    doctor,
    status,
    check,
    diff,
    report,
    replay,
    fork,
    eval,
    predict,
    export,
    average,
)
