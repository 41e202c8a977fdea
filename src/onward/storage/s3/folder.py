"""A run folder in a bucket. Files go straight there; logs are appended to in a scratch directory."""

import io
from collections.abc import Callable, Iterable
from contextlib import suppress

from onward.errors import OnwardError
from onward.storage.folder import CHECKPOINTS, Folder, Holder, Pieces
from onward.storage.log_pieces import PIECES, is_log
from onward.storage.s3.bucket import Bucket
from onward.storage.s3.connection import S3Error
from onward.storage.s3.logs import BucketLogs
from onward.storage.s3.reader import ObjectReader
from onward.storage.scratch import make_scratch


class S3Folder(Folder):
    has_file_locks = False

    def __init__(self, location: str) -> None:
        parts = location.removeprefix("s3://").split("/")
        if not parts[0] or {".", ".."} & set(parts):
            raise OnwardError(f"{location} is not of the form s3://bucket/path, with no . or .. in it.")
        name, *path = filter(None, parts)
        self._bucket = Bucket(name, "/".join(path))
        try:
            self._bucket.probe()
        except S3Error as error:  # this early, a refusal means that the address or the set-up is wrong
            raise (error if error.is_transient else OnwardError(str(error))) from None
        except FileNotFoundError:
            raise OnwardError(f"{location}: the server does not speak S3. Check AWS_ENDPOINT_URL.") from None
        self.location = location
        self.key = "/".join(["s3:/", name, *path])
        self.root = self.local = make_scratch(self)
        self._logs = BucketLogs(self._bucket, self.open, self.local, self._may_write)

    def names(self, directory: str = "") -> list[str]:
        return self._bucket.below(directory)

    def size(self, name: str) -> int | None:
        entry = self._bucket.entry(name)
        return entry.size if entry else None

    def bytes_used(self) -> int:
        return sum(self._bucket.sizes_below("", deep=True).values())

    def open(self, name: str) -> io.BufferedIOBase:
        return io.BufferedReader(ObjectReader(self._bucket, name))

    def read_range(self, name: str, start: int, length: int) -> bytes:
        return self._bucket.start_reading(name, start, length).result().data

    def write(self, name: str, pieces: Pieces) -> None:
        self._guard()
        self._bucket.put(name, pieces)

    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """Atomic, where the store has conditional writes."""
        found = version = None
        with suppress(FileNotFoundError), ObjectReader(self._bucket, name) as file:
            found, version = file.readall(), file.entry.version
        if found != old:
            return False
        # A retry fails its condition if the first try arrived and only its answer was lost.
        return self._bucket.put_over(name, [new], version) or self.read_if_there(name) == new

    def remove(self, name: str) -> None:
        files = self._bucket.below(name, deep=True)
        self._guard()
        for file in files:
            self._bucket.delete(f"{name}/{file}")
        self._bucket.delete(name)

    def move(self, directory: str, to: str) -> None:
        """Nothing is deleted until all is copied, so a kill leaves at worst a second copy."""
        self._guard()
        for file in self._bucket.below(directory, deep=True):
            if not file.endswith("/"):
                self._bucket.copy(f"{directory}/{file}", f"{to}/{file}")
        self.remove(directory)

    def hold(self, holder: Holder, say: Callable[[str], None]) -> None:
        super().hold(holder, say)
        self._bucket.versions.start_freeing(say)

    def fetch_logs(self) -> None:
        self._logs.fetch(to_append=self.holder is not None)
        if self.holder is not None and self._may_write():
            with suppress(OSError):  # the credentials may not allow it
                self._bucket.abort_uploads(_is_large_and_own)

    def sync_logs(self, names: Iterable[str]) -> None:
        self._logs.sync(names)

    def share_events(self) -> None:
        self._logs.share_events()

    def close_logs(self) -> None:
        self._logs.close()

    def seize_logs(self) -> None:
        """Every writer appends to copies of its own, and checks the lease before it sends them."""

    def abandon_logs(self) -> None:
        """As for `seize_logs`."""

    def _may_write(self) -> bool:
        return self.holder is None or self.holder.holds()


def _is_large_and_own(name: str) -> bool:
    """Whether a run's writer may upload it in parts. Any other upload in the folder is someone else's."""
    directory = name.partition("/")[0]
    return is_log(name) or directory == PIECES or (directory == CHECKPOINTS and name.endswith(".safetensors"))
