"""Takes a user's `DataLoader` apart, and does to each batch what the loader would have done."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from onward.data.loading import Collate
from onward.errors import OnwardError

_PREPARED = "DataLoaderShard"  # by Accelerate
# Their `__iter__` adds nothing to the batches that is not done here.
_UNDERSTOOD = ("DataLoader", "StatefulDataLoader", _PREPARED)


@dataclass
class _Alone:
    """Collates as a loader with `batch_size=None` does."""

    collate: Any

    def __call__(self, rows: list[Any]) -> Any:
        return self.collate(rows[0])


class UsersLoader:
    """Gives the parts of a `DataLoader`. The loader itself is never iterated."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        owner = next(kind for kind in type(loader).__mro__ if "__iter__" in vars(kind))
        self._is_prepared = owner.__name__ == _PREPARED
        if owner is not DataLoader and not (
            owner.__name__ in _UNDERSTOOD and owner.__module__.startswith(("torchdata.", "accelerate."))
        ):
            raise OnwardError(
                f"{owner.__name__} has an __iter__ of its own, which Onward would pass over. Give a plain "
                "DataLoader, or iterate this one yourself inside `run.epochs`, which saves between epochs."
            )
        self._pins = loader.pin_memory and torch.cuda.is_available()

    @property
    def collate(self) -> Collate | None:
        function = self.loader.collate_fn
        if self.loader.batch_sampler is None:
            return _Alone(function)
        return None if function is default_collate else function

    def delivered(self, batch: Any, is_last: bool) -> Any:
        """Pin a batch or move it to its device."""
        batch = pin_memory(batch) if self._pins else batch
        if not self._is_prepared:
            return batch
        from accelerate.utils import send_to_device

        self.loader.end_of_dataloader = is_last  # which makes `accumulate` step
        return batch if self.loader.device is None else send_to_device(batch, self.loader.device)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Tell Accelerate that a pass over the loader is under way."""
        if self._is_prepared:
            self.loader.begin()
        try:
            yield
        finally:
            if self._is_prepared:
                self.loader.end()
