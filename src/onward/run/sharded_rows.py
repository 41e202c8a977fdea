"""Shares out a stream of shards. Each slice has a reader, in the process that computes the slice.

Where a reader has run out, or there are fewer shards than slices, the other readers fill its slice. Their
examples are then sent between the processes. Every process learns each reader's place at every step, so all
hold the same state, and it does not tell how many they are.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from onward import seeds
from onward.data.plan import Position
from onward.data.readers import ReaderPlace, Readers, Reading
from onward.data.sending import pack_rows
from onward.data.shards import Seeding, Sharded
from onward.distributed.all_to_all import all_to_all
from onward.distributed.group import PeerLost
from onward.distributed.ordered_sum import cut
from onward.errors import OnwardError, headline
from onward.run.batch_sources import Slicing
from onward.run.stream_rows import Ahead, Portion, Read, Rows, Until

_LEAST_BLOCK = 32
Origin = tuple[int, int]
"""A reader, and the number of an example among those that it gives to this step."""


class ShardedRows(Rows):
    """Gathers each step's examples from the readers."""

    def __init__(
        self, stream: Sharded, portion: Portion, slicing: Slicing, seeding: Seeding, ahead: Ahead
    ) -> None:
        self._stream = stream
        self._portion = portion
        self._slicing = slicing
        self._group = slicing.group
        self._seeding = seeding
        self._ahead = ahead
        self._running = ExitStack()
        self._readers: Readers | None = None
        self._is_checked = self._group.size == 1

    def resume(self, state: dict[str, Any] | None) -> None:
        self._state = state if state and state.get("order") == self._stream.identity else None

    @contextmanager
    def reading(self, start: Position, until: Until) -> Iterator[None]:
        if self._state and self._state["epoch"] != start.epoch:
            self._state = None
        try:
            yield
        finally:
            self._end()

    def read(self, position: Position) -> Read:
        size = self._portion.size
        rows = self._gather(self._readers or self._begin(position, size), size, position.step)
        total = sum(self._counts)
        own = self._dealt(rows, self._slicing.cut(list(range(self._portion.kept(total)))))
        if total < size:
            self._end()
            return Read(total, own)
        places = [place and list(place) for place in self._places]
        return Read(size, own, {"epoch": position.epoch, "order": self._stream.identity, "readers": places})

    def _begin(self, position: Position, size: int) -> Readers:
        group, slices = self._group, self._slicing.slices
        # An epoch keeps the readers that it began with, also if the slices are changed.
        stored = self._state["readers"] if self._state else [ReaderPlace()] * min(slices, self._stream.shards)
        self._places: list[ReaderPlace | None] = [place and ReaderPlace(*place) for place in stored]
        self._homes = [reader * slices // len(stored) for reader in range(len(stored))]
        ranks = {index: rank for rank in range(group.size) for index in group.own_slices(slices, rank)}
        self._ranks = [ranks[home] for home in self._homes]
        starts = {n: place for n, place in enumerate(self._places) if place and self._ranks[n] == group.rank}
        epoch_start = seeds.Moment(position.step - position.batch_index, position.epoch)
        block_size = max(_LEAST_BLOCK, -(-size // len(stored)))
        reading = Reading(self._stream, self._seeding, epoch_start, len(stored), block_size, starts)
        self._readers = Readers(reading)
        self._running.enter_context(self._readers.in_workers(*self._ahead))
        return self._readers

    def _end(self) -> None:
        self._running.close()
        self._readers = None

    def _gather(self, readers: Readers, size: int, step: int) -> dict[int, list[Any]]:
        """Take equal parts from the readers that have examples left, until the batch is full."""
        rows: dict[int, list[Any]] = defaultdict(list)
        self._counts = [0] * len(self._places)
        while (lack := size - sum(self._counts)) and (live := [n for n, p in enumerate(self._places) if p]):
            report: dict[int, tuple[int, ReaderPlace | None]] = {}
            try:
                for number, part in zip(live, cut(lack, len(live)), strict=True):
                    if part and self._ranks[number] == self._group.rank:
                        taken, place = readers.take(number, len(part))
                        rows[number] += taken
                        report[number] = len(taken), place
                if not self._is_checked and rows:  # now, not when the first reader runs out hours later
                    self._is_checked = bool(pack_rows([each[:1] for each in rows.values()]))
            except Exception as error:
                self._share(step, error)
                raise
            for number, (count, place) in self._share(step, report).items():
                self._counts[number] += count
                self._places[number] = place
        return rows

    def _share(self, step: int, report: Any) -> dict[int, tuple[int, ReaderPlace | None]]:
        """Join all processes' reports. Where one has an error instead, all fail at this step."""
        if has_failed := isinstance(report, Exception):
            lost = PeerLost(f"Process {self._group.rank} could not read its shards: {headline(report)}")
            report = OnwardError(str(report)) if isinstance(report, OnwardError) else lost
        reports = self._group.share(f"the examples of step {step + 1}", report)
        if has_failed:
            return {}
        for error in (each for each in reports if isinstance(each, Exception)):
            raise error
        return {number: value for each in reports for number, value in each.items()}

    def _origins(self, slices: list[list[int]]) -> list[list[Origin]]:
        """Fill each slice from its own reader, and then from what the others have over."""
        origins: list[list[Origin]] = [[] for _ in slices]
        spare: list[Origin] = []
        for reader, (home, count) in enumerate(zip(self._homes, self._counts, strict=True)):
            given = [(reader, number) for number in range(count)]
            room = len(slices[home]) - len(origins[home]) if home < len(slices) else 0
            if room:
                origins[home] += given[:room]
            spare += given[room:]
        spare.reverse()
        for part, examples in zip(origins, slices, strict=True):
            part += [spare.pop() for _ in range(len(examples) - len(part))]
        return origins

    def _dealt(self, rows: dict[int, list[Any]], slices: list[list[int]]) -> dict[int, Any]:
        """Return the examples of this process's slices, by their number in the batch."""
        group, origins = self._group, self._origins(slices)
        parcels: list[dict[int, Any]] = [{} for _ in range(group.size)]
        is_sent = False
        for rank, parcel in enumerate(parcels):
            stand_in = range(1 if slices and self._slicing.gives_all_work else 0)
            for index in group.own_slices(len(slices), rank) or stand_in:
                for example, (reader, number) in zip(slices[index], origins[index], strict=True):
                    is_sent |= self._ranks[reader] != rank
                    if self._ranks[reader] == group.rank:
                        parcel[example] = rows[reader][number]
        own, parcels[group.rank] = parcels[group.rank], {}
        for message in all_to_all(group, list(map(pack_rows, parcels))) if is_sent else ():
            own |= pickle.loads(message)
        return own
