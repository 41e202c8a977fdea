"""Commands that use a trained model."""

from typing import Annotated

from typer import Argument, Option

from onward.cli.output import printing_to_standard_error

Model = Annotated[str, Argument(metavar="RUN", help="A run folder or an export.")]
Which = Annotated[
    str | None,
    Option("--checkpoint", metavar="last|best|N|NAME", help="By default the best, or else the last."),
]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Settings, such as task.test=new.csv or eval.batch_size=256."),
]
OutFolder = Annotated[str, Option(metavar="DIR", help="A new or empty folder, or an earlier export.")]


def eval(
    run: Model,
    overrides: Overrides = None,
    split: Annotated[str, Option(metavar="valid|test|train", help="The data to score.")] = "valid",
    checkpoint: Which = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON alone.")] = False,
) -> None:
    """Score a trained model on a split of its task's data."""
    with printing_to_standard_error():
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
    overrides: Overrides = None,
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
) -> None:
    """Write a checkpoint's weights as model.safetensors, with what is needed to load them."""
    from onward.inference.export import export_run

    print(export_run(run, out, checkpoint, only or ()))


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
    from onward.inference.average import average_run

    print(average_run(run, out, last, best, checkpoint or ()))


COMMANDS = (eval, predict, export, average)
