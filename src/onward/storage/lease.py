"""Reads the lease: who holds a folder, whether that process lives, and which step it has reached."""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

LOCK = ".lock"
LEASE = ".lease"

Lease = dict[str, Any]


def parse(text: bytes | None) -> Lease:
    """Empty for a lease that is missing or unreadable, which holds nobody back."""
    try:
        lease: Lease = json.loads(text or b"")
        return lease | {
            "pid": int(lease["pid"]),
            "seconds": min(float(lease["seconds"]), 3600.0),
            "renewed": float(lease.get("renewed", 0)),
            "step": int(lease.get("step", 0)),
        }
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return {}


def describe(holder: Lease | None) -> str:
    if not holder:
        return "another process"
    return f"process {holder['pid']} on {holder.get('host')} (since {holder.get('since')})"


def this_process() -> Lease:
    pid = os.getpid()
    return {"host": socket.gethostname(), "pid": pid, "pid_space": _pid_space(), "born": _birth_of(pid)}


def has_ended(holder: Lease) -> bool | None:
    """None where this process cannot see that one."""
    if (holder.get("host"), holder.get("pid_space")) != (socket.gethostname(), _pid_space()):
        return None
    if holder.get("born"):  # which tells it from a later process of the same number
        return bool(holder["born"] != _birth_of(holder["pid"]))
    try:
        os.kill(holder["pid"], 0)
    except (ProcessLookupError, OverflowError):
        return True
    except PermissionError:
        pass
    return False


def is_live(holder: Lease) -> bool:
    """For showing only: between hosts it trusts their clocks, which the lock never does."""
    if not holder:
        return False
    if (ended := has_ended(holder)) is not None:
        return not ended
    return bool(time.time() - holder["renewed"] < holder["seconds"])


def _pid_space() -> str:
    """Containers can share a host name and yet not see each other's processes."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return ""


def _birth_of(pid: int) -> str | None:
    """In clock ticks since the boot. None for a process that has died, even if nobody has waited for it."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if state == "Z" else fields[18]
    return None
