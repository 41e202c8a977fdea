"""Lets the processes hear from each other while their main threads are blocked."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from onward.distributed.group import Group

Beat = dict[str, Any]


class Heartbeats:
    """Posts this process's beats in the launcher's store, on a thread, since the store may not answer."""

    def __init__(self, group: Group, period: float, beat: Callable[[], Beat]) -> None:
        """All processes must build one together."""
        self._group = group
        self._period = period
        self._beat = beat
        self._stopped = threading.Event()
        self.is_listening = False
        self.heard: list[tuple[int, Beat]] = []
        """While listening, each process's latest beat with its number."""
        self._post(group.notes, 0)
        self._thread = threading.Thread(target=self._keep_beating, name="onward-heartbeats", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)

    def _post(self, store: Any, number: int) -> None:
        store.set(f"beat/{self._group.rank}", json.dumps([number, self._beat()]))

    def _keep_beating(self) -> None:
        keys, number, store = [f"beat/{rank}" for rank in range(self._group.size)], 0, None
        while not self._stopped.wait(self._period):
            with suppress(RuntimeError):
                store = store or self._group.notes.clone()  # the main thread may be waiting on the original
                self._post(store, number := number + 1)
                self.heard = (
                    [tuple(json.loads(each)) for each in store.multi_get(keys)] if self.is_listening else []
                )
