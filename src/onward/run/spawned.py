"""What a spawned loader worker has in place of a `Run`'s boundary, where a forked one has an old copy."""

from types import SimpleNamespace

from onward.errors import OnwardError


class SpawnedBoundary:
    is_forked = True

    def __init__(self, location: str) -> None:
        self.folder = SimpleNamespace(location=location)

    def require_open(self) -> None:
        raise OnwardError(
            "A loader worker cannot log or keep. Put the value in the batch, and log it in the loop."
        )
