"""What a check is given, and what it reports."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from onward.distributed.group import Group


class Finding(NamedTuple):
    """One row of the table. A failure has a cure."""

    check: str
    result: Literal["ok", "FAILED", "skipped"]
    detail: str
    cure: str = ""


Findings = Iterator[Finding]


@dataclass(frozen=True)
class Machine:
    """What is being checked, as one process sees it."""

    group: Group
    device: torch.device
    precisions: Sequence[str]
    scratch: str
    """A new folder inside the user's, with the same address in every process."""

    def on_all(self, own: Finding) -> Finding:
        """Return the first failure of any process, or else rank 0's finding. All must call this."""
        findings = self.group.share(own.check, own)
        failed = [rank for rank, each in enumerate(findings) if each.result == "FAILED"]
        if not failed or self.group.size == 1:
            return findings[0]
        first = findings[failed[0]]
        where = f"process {failed[0]}" + (f" and {len(failed) - 1} more" if failed[1:] else "")
        return first._replace(detail=f"{where}: {first.detail}")
