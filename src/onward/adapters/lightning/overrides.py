"""Overrides methods of single objects, which can still be pickled for a loader's workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


class Override:
    """Stands in for one object's method. A copy of that object gets its class's method back."""

    def __init__(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        self._owner, self._name, self._function = owner, name, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (getattr(type(self._owner), self._name), self._owner)


@contextmanager
def overridden(owner: Any, **methods: Callable[..., Any]) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in methods if name in own}
    own |= {name: Override(owner, name, function) for name, function in methods.items()}
    try:
        yield
    finally:
        for name in methods:
            del own[name]
        own |= before
