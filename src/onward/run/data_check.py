"""Holds an own loop's data to the contents that it had at the checkpoint."""

from typing import Any

from onward.checkpoint.identity import DATA_CONTENTS, may_be_same_contents
from onward.checkpoint.restorer import Restorer
from onward.data.contents import digest_of
from onward.distributed.group import Group


class DataCheck:
    """Digests the data at the first boundary and at each save, and so never once an epoch.

    Data that the loop is seen to change is stored as None from then on, and is not compared again.
    """

    def __init__(self, group: Group, restorer: Restorer) -> None:
        self._group = group
        self._restorer = restorer
        self._dataset: Any = None
        self._is_of_the_checkpoint = False
        self._first: str | None = None

    def follow(self, dataset: Any, is_of_the_checkpoint: bool) -> None:
        """Take the data of the loop or epoch that begins. A later epoch than the checkpoint's may differ."""
        self._dataset, self._is_of_the_checkpoint = dataset, is_of_the_checkpoint

    def at_first_boundary(self) -> None:
        """Compare only now that all state is back, since the data may be a part of it."""
        manifest = self._restorer.manifest
        if self._dataset is None or (manifest and not manifest.seed_origin):  # which began in format 1
            return
        stored = manifest.identity if manifest else {}
        now = self._group.on_rank_zero("the data", lambda: digest_of(self._dataset))
        if now is None and DATA_CONTENTS not in stored:
            return
        was = stored.get(DATA_CONTENTS, now)
        if was is not None and (self._is_of_the_checkpoint or may_be_same_contents(was, now)):
            self._first = now
        self._restorer.require({DATA_CONTENTS: self._first})

    def before_save(self) -> None:
        if self._first is not None and self._group.is_rank_zero and digest_of(self._dataset) != self._first:
            self._first = self._restorer.identity[DATA_CONTENTS] = None
