"""Says whether prepared data may be cached. Commands set this and recipes read it, so it lies below both."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_may_store = ContextVar("may_store", default=True)


def may_store() -> bool:
    """Tell whether what is prepared now may be added to the cache."""
    return _may_store.get()


@contextmanager
def storing_nothing() -> Iterator[None]:
    """Keep what is prepared in here out of the cache, which is still read."""
    token = _may_store.set(False)
    try:
        yield
    finally:
        _may_store.reset(token)
