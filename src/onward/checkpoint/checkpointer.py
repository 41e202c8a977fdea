"""Decides when to save, and under which names."""

import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from onward.checkpoint import cadence
from onward.checkpoint.frozen import LeavingOut
from onward.checkpoint.manifest import Manifest, Progress
from onward.checkpoint.restorer import Restorer
from onward.checkpoint.retention import names_after
from onward.checkpoint.writer import Writer
from onward.data.plan import Position
from onward.distributed.group import Group
from onward.errors import OnwardError
from onward.intervals import Interval
from onward.metrics.account import Account, uptime

_FREE_SAVING_SECONDS, _SAVING_SHARE = 1.0, 0.05


@dataclass(frozen=True)
class SavePolicy:
    """Says how often to save, how many checkpoints stay, and what they leave out."""

    every: Interval | None
    keep: int
    leave_out_frozen: LeavingOut


class Checkpointer:
    """Saves the state when that is due. Its `restorer` reads checkpoints, and its `writer` writes them."""

    def __init__(
        self, group: Group, policy: SavePolicy, restorer: Restorer, writer: Writer, account: Account
    ) -> None:
        self._account = account
        self._group = group
        self._every = policy.every
        self.restorer = restorer
        self.writer = writer
        newest = restorer.newest
        self.saved = newest.progress if newest else None
        """Where the loop stood at the newest save."""
        self._saved_at = self._opened_at = time.monotonic()
        self._is_time = False
        """Whether an interval of time, given or chosen, is over."""
        self._names: set[str] = set()
        self.ranking: dict[str, int] | None = None
        """The trainer's "best" names with their steps. Each save replaces all such names with these."""
        self.needs_same_processes = False
        """Whether a resume is exact only on this number of processes."""
        self.witness = newest.witness if newest else None
        """The key of the newest checkpoint's witness."""
        self.accepted_causes = set(newest.accepted_causes if newest else ())
        self.is_urgent = False
        """Makes the next boundary save."""

    def keep(self, name: str, may_change: bool = True) -> None:
        """Hold the next checkpoint under a name. If the weights may change before it, copy them now."""
        self._names.add(name)
        if may_change:
            self.writer.keeper.note(name)

    def requests(self) -> tuple[bool, set[str]]:
        """Tell what this process knows that may make a save due."""
        elapsed, every = time.monotonic() - self._saved_at, self._every
        if every or elapsed < cadence.SHORTEST_SECONDS or self.writer.is_busy:
            return bool(every and 0 < every.seconds <= elapsed), self._names
        account, writer = self._account, self.writer
        interval, _ = cadence.choose_interval(
            writer.cost, uptime(account.seconds), account.failures, writer.is_local
        )
        return elapsed >= interval, self._names

    def agree(self, requests: Collection[tuple[bool, set[str]]]) -> None:
        """Take every process's names and rank 0's clock, so that all decide alike."""
        (self._is_time, *_), names = zip(*requests, strict=True)
        self._names.update(*names)

    def has_news(self, is_first_boundary: bool) -> bool:
        """Say whether a name, a new run or an accepted change needs recording, whatever the interval."""
        restorer = self.restorer
        # A fork accepts changes at its first start alone, so that start saves over the mark.
        is_unrecorded = is_first_boundary and (
            self.saved is None or restorer.changes or restorer.is_open_fork
        )
        return bool(self._names or is_unrecorded or self.is_urgent)

    def is_step_due(self, at: Position) -> bool:
        every, is_new = self._every, self.saved is None or self.saved.step != at.step
        return is_new and (self._is_time or bool(every and every.is_due(at.step, at.epoch, at.batch_index)))

    def is_epoch_due(self, at: Position) -> bool:
        """Decide for a run that can save only between epochs."""
        if self.saved is None or (self.saved.step, self.saved.epoch) == (at.step, at.epoch):
            return self.saved is None
        if (
            self._every is None
        ):  # at each epoch's end, unless they are so short that saving would slow the run
            allowed = _FREE_SAVING_SECONDS + _SAVING_SHARE * (time.monotonic() - self._opened_at)
            return self._group.broadcast(self.writer.stalled_seconds <= allowed, 0)
        if self._every.steps:
            return at.step // self._every.steps > self.saved.step // self._every.steps
        return self._is_time or self._every.is_due(at.step, at.epoch, 0)

    def save(self, progress: Progress, describe: Callable[[dict[str, int]], Manifest]) -> None:
        """Begin a save. `describe` makes the manifest from the names, once the state has been copied."""
        given = self._given(progress.step)
        self.writer.save(
            progress.step, lambda: describe(given), sorted(self._names), self.ranking is not None
        )
        self._names.clear()
        self.is_urgent = False
        self.saved, self._saved_at, self._is_time = progress, time.monotonic(), False

    def kept_if_saved(self, step: int) -> dict[str, int]:
        """Give the names that a save would now hold. Only rank 0 knows them."""
        self.writer.wait()
        held = self.writer.last.kept if self.writer.last else {}
        return names_after(held, self._given(step), self.ranking is not None)

    def _given(self, step: int) -> dict[str, int]:
        return dict.fromkeys(sorted(self._names), step) | (self.ranking or {})


def checked_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"(?!last$|step-)[^\W\d][\w.-]*", name):
        raise OnwardError(f"{name!r} cannot name a checkpoint. Use a word other than 'last', such as 'best'.")
    return name
