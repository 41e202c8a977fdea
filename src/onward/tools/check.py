"""Verifies every checkpoint of a run."""

from collections.abc import Callable

from onward.checkpoint.layout import DAMAGED, require_run
from onward.checkpoint.reading import Checkpoint, readable, saved_steps
from onward.errors import DamageError, RunFailure
from onward.storage.folder import open_folder


def check_run(location: str, report: Callable[[str], None]) -> bool:
    """Report on each checkpoint, and return whether there is one and all are whole and finite."""
    folder = open_folder(location)
    require_run(folder)
    faults = 0
    steps = saved_steps(folder)
    for step in steps:
        try:
            (checkpoint := Checkpoint(folder, step)).verify()
            fault = checkpoint.manifest.fault
            report(f"step {step}: UNHEALTHY: {fault}" if fault else f"step {step}: whole")
            faults += bool(fault)
        except RunFailure:  # the network's fault, not the checkpoint's
            raise
        except (DamageError, OSError) as error:
            if step in saved_steps(folder):  # else a live run has just cleared it
                report(f"step {step}: DAMAGED: {error}")
                faults += 1
    newest = next(readable(folder), None)
    for name, step in newest.manifest.kept.items() if newest else ():
        if step not in saved_steps(folder):
            report(f"step {step}: MISSING, though it is kept as {name}")
            faults += 1
    if aside := folder.names(DAMAGED):
        report(f"Set aside earlier, in {folder.where(DAMAGED)}: {', '.join(aside)}")
    if not steps:
        report(f"{folder} holds no checkpoint.")
    return bool(steps) and not faults
