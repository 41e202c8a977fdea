"""Turns what is logged into rows, which do not depend on which process computed which slice.

Process 0 holds a step's rows back until the others' values have come with the next boundary. Fetching
them as the step ends would hang whenever it ends in an exception.
"""

import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import takewhile
from typing import Any

from onward.distributed.group import Group
from onward.errors import OnwardError
from onward.metrics.metrics_log import loggable
from onward.metrics.window import Entry, Window, fetched

Outbox = dict[str, list[Entry]]
_LAST_CALL = timedelta(seconds=10)


class MetricReducer:
    """Collects logged values from all processes, and hands finished rows to `write_row` on rank 0."""

    def __init__(
        self,
        group: Group,
        window: dict[str, list[Any]],
        write_row: Callable[[int, str, dict[str, Any]], None],
    ) -> None:
        self._group = group
        self._write_row = write_row
        self._train = Window(window)
        self._others: dict[str, Window] = {}
        self._ended: tuple[int, bool] | None = None
        self._held_back: list[tuple[int, str, Window]] = []
        self.has_all_values = True
        """Whether rank 0 had all that the others had logged, at the last sync."""
        self.latest: dict[str, dict[str, Any]] = {}
        """The last row of each split."""
        self.step_rows: list[tuple[str, dict[str, Any]]] = []
        """The rows that the latest step has completed, on rank 0."""

    def add(
        self, step: int, place: tuple[int, int], weight: float, split: str, values: Mapping[str, Any]
    ) -> None:
        """Log from inside a step. Outside its slices, process 0 speaks for all."""
        if self._group.is_rank_zero or place[1] >= 0:
            entries = [Entry(step, place, weight, name, loggable(name, v)) for name, v in values.items()]
            self._window(split).entries += entries

    def require_new(self, step: int, place: tuple[int, int], split: str, names: Collection[str]) -> None:
        """Refuse a name that the step has logged from another place, since the two would be averaged."""
        for entry in takewhile(lambda entry: entry.step == step, reversed(self._window(split).entries)):
            if entry.name in names and entry.place != place:
                raise OnwardError(
                    f"A callback logs `{entry.name}`, which the step logs too. Use another name."
                )

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        """Log from between steps."""
        window = Window()
        window.entries += [Entry(step, (0, 0), 1, name, loggable(name, v)) for name, v in values.items()]
        if self._ended:
            self._held_back.append((step, split, window))
        else:
            self._write(step, split, window)

    def drop_after(self, step: int) -> None:
        """Forget what a step has logged that is computed again, or has failed."""
        for window in (self._train, *self._others.values()):
            window.entries = [entry for entry in window.entries if entry.step <= step]

    def end_step(self, step: int, ends_window: bool) -> None:
        self._ended = step, ends_window
        if self._group.size == 1:
            self.settle(())

    def outbox(self, with_open_window: bool = False) -> Outbox:
        """What process 0 needs from this one now."""
        if self._group.is_rank_zero:
            return {}
        windows = dict(self._others)
        # Sent at once, so that rank 0 can save alone. Reading a number from a GPU would cost a sync.
        is_free = not any(hasattr(entry.value, "item") for entry in self._train.entries)
        if is_free or with_open_window or (self._ended and self._ended[1]):
            windows["train"] = self._train
        outbox = {
            split: [e._replace(value=fetched(e.value)) for e in w.entries] for split, w in windows.items()
        }
        for window in windows.values():
            window.entries.clear()
        return outbox

    def settle(self, outboxes: Sequence[Outbox]) -> None:
        self.has_all_values = all("train" in outbox for outbox in outboxes[1:])
        for outbox in outboxes if self._group.is_rank_zero else ():
            for split, entries in outbox.items():
                self._window(split).entries += entries
        if self._ended:
            (step, ends_window), self._ended = self._ended, None
            windows = [("train", self._train)] if ends_window else []
            windows += [(split, self._others.pop(split)) for split in sorted(self._others)]
            self.step_rows = [(split, row) for split, w in windows if (row := self._write(step, split, w))]
            held_back, self._held_back = self._held_back, []
            for each in held_back:
                self._write(*each)

    def open_window(self) -> dict[str, list[Any]]:
        """The totals that are in no row yet, for a checkpoint. All processes must call this."""
        self.settle(self._group.share("the log", self.outbox(with_open_window=True)))
        return self._train.totals()

    def settle_without_a_boundary(self, name: str) -> None:
        """After a `break` out of the whole loop. Waits only briefly, since not all may have left it."""
        if self._ended:
            notes, keys = self._group.notes, [f"{name}/{self._ended[0]}/{r}" for r in range(self._group.size)]
            with suppress(RuntimeError):
                notes.set(keys[self._group.rank], pickle.dumps(self.outbox()))
                if self._group.is_rank_zero:
                    notes.wait(keys, _LAST_CALL)
                    self.settle(list(map(pickle.loads, notes.multi_get(keys))))

    def _window(self, split: str) -> Window:
        return self._train if split == "train" else self._others.setdefault(split, Window())

    def _write(self, step: int, split: str, window: Window) -> dict[str, Any]:
        if means := window.take_means() if self._group.is_rank_zero else {}:
            self.latest[split] = means
            self._write_row(step, split, means)
        return means
