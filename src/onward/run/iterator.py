"""The iterator that the user's `for` gets. Python tells it of a `break` only by letting go of it."""

from collections.abc import Callable, Generator, Iterator
from functools import cache
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader

from onward.run.exits import Exit
from onward.run.state import LoopState
from onward.run.unwinding import Consumer

Loop = Generator[Any, None, None]
T = TypeVar("T")
_OF_A_LOADER = ("dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "num_workers", "collate_fn")


class LoopIterator(Generic[T]):
    """Hands out a loop's items, and notes how the user's `for` was left."""

    def __init__(
        self, loop: Loop, state: LoopState, exit: Exit, length: Callable[[], int | None], data: Any
    ) -> None:
        self._data = data
        self._loop = loop
        self._length = cache(length)
        self._state = state
        self._exit = exit
        self._consumer: Consumer | None = None
        """Set while a `for` is under way."""
        self._was_left = False

    def __len__(self) -> int:
        """Count all the items, also those from before a restart, so that a mean over them is the same."""
        if (length := self._length()) is None:
            raise TypeError("The data does not say how many batches it has.")
        return length

    def __getattr__(self, name: str) -> Any:
        """Stand in for the loader, as in a function that reads `len(loader.dataset)`."""
        if name in _OF_A_LOADER and isinstance(self._data, DataLoader):
            return getattr(self._data, name)
        raise AttributeError(f"The batches of a Run have no attribute {name!r}.")

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> T:
        self._was_left = False
        return next(self._loop)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[T]:
        """Belongs to one `for` alone, so it sees a `break` even while a progress bar holds the handle."""
        self._was_left, self._consumer = False, Consumer()
        try:
            for item in self._loop:  # noqa: UP028, since `yield from` would close the loop
                yield item
        except GeneratorExit:
            if self._consumer:
                self._note_leaving(self._consumer.is_unwinding())
            if self._state.ended_for_good:
                self.close()
            raise
        except Exception:
            self._note_leaving(by_exception=True)
            raise
        finally:
            self._consumer = None

    @property
    def is_running(self) -> bool:
        """Whether the loop's own code is on the stack, as it is for a callback."""
        return bool(self._loop.gi_running)  # type: ignore[attr-defined]

    def was_left(self) -> bool:
        """Also where a variable still holds the iterator, as with `bar = tqdm(enumerate(batches))`."""
        if self._consumer and self._consumer.has_left():
            self._note_leaving(self._consumer.may_have_caught())
        return self._was_left

    def close(self) -> None:
        self.was_left()
        self._consumer = None
        try:
            self._loop.close()
        except BaseException as error:  # which Python would print and ignore
            self._exit.put_off(error)

    __del__ = close

    def _note_leaving(self, by_exception: bool) -> None:
        self._was_left, self._consumer = True, None
        self._state.was_interrupted |= by_exception
