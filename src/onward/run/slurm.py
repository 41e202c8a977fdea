"""What a SLURM job tells its processes, and what they can ask of it."""

import os
import subprocess
import time

from onward.metrics.progress import say

_PATIENCE_SECONDS = 30


def job_id() -> str | None:
    # One task of an array has the array's own number, which would name them all.
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID", ""), os.environ.get("SLURM_ARRAY_TASK_ID", "")
    if array.isdecimal() and task.isdecimal():
        return f"{array}_{task}"
    return job if (job := os.environ.get("SLURM_JOB_ID", "")).isdecimal() else None


def seconds_left() -> float | None:
    """Until the job's end. One that has passed was put off since the job began, and is not known."""
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    return left if end.isdecimal() and (left := int(end) - time.time()) > 0 else None


def requeue() -> None:
    if not (job := job_id()):
        return
    say(f"Asking SLURM to requeue job {job}.")
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=_PATIENCE_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        say(f"Job {job} was not requeued ({error}). The run is saved: submit the same script again.")
