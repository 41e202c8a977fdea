"""Commands that go back to an earlier step. Neither changes the run."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Exit, Option

from onward.cli.inspection import RunFolder
from onward.cli.output import printing_to_standard_error


def replay(
    run: RunFolder,
    step: Annotated[int, Option(min=1, metavar="N", help="The step, counted from 1 as in the log.")],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="For what has moved, such as task.train=FILE or device=cpu."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON alone.")] = False,
) -> None:
    """Compute a step again, and show its examples, losses and gradients. Exits 1 if the log disagrees."""
    with printing_to_standard_error():
        from onward.metrics.jsonl import to_line
        from onward.tools.replay import replay_step
        from onward.trainer.config.trees import parse_overrides

        found = replay_step(run, step, parse_overrides(overrides or []))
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


COMMANDS = (replay, fork)
