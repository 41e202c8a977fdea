"""Commands that read run folders and never change them."""

import json
from typing import Annotated

from typer import Argument, Exit, Option

RunFolder = Annotated[str, Argument(metavar="RUN", help="A run folder.")]


def status(
    run: Annotated[str, Argument(metavar="RUN", help="A run folder, or a folder of them.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON alone.")] = False,
    watch: Annotated[bool, Option("--watch", help="Follow it for as long as it is live.")] = False,
) -> None:
    """Show where a run stands, and the command that resumes it."""
    from onward.tools import status_text
    from onward.tools.status import read_status

    if watch:
        return status_text.watch(run, as_json)
    found = read_status(run)
    print(json.dumps(found, indent=2) if as_json else status_text.format_status(found))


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


COMMANDS = (status, check, diff, report)
