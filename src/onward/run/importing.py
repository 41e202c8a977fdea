"""A script that trains at its top level must not do so when it is imported only for its task."""

from collections.abc import Iterator
from contextlib import contextmanager

from onward.errors import OnwardError

_sources: list[str] = []


@contextmanager
def importing_a_task(source: str) -> Iterator[None]:
    _sources.append(source)
    try:
        yield
    finally:
        _sources.pop()


def require_no_import_under_way() -> None:
    if _sources:
        raise OnwardError(
            f"{_sources[-1]} starts to train as soon as it is imported, and only its task is wanted here. "
            'Nothing was trained. Put that call under `if __name__ == "__main__":`.'
        )
