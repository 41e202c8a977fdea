"""In a bucket with versioning, frees what a run's writer overwrites or deletes.

Every upload carries a mark. Freeing goes back through an object's versions only while they have it, so
whatever anyone else has written, overwritten or deleted can still be recovered.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any

from onward.storage.s3.connection import S3Error

MARK = "onward-upload"
_LISTED = 16  # an object has two, unless kills or a missing permission have left more


def mark_of(head: dict[str, Any]) -> str | None:
    return next((value for name, value in head.get("Metadata", {}).items() if name.lower() == MARK), None)


class Versions:
    """Deletes the old versions of the objects that this writer replaces or removes."""

    def __init__(self, call: Callable[..., Any], key_of: Callable[[str], str]) -> None:
        self._call = call
        self._key_of = key_of
        self._is_versioned = False
        self._say: Callable[[str], None] | None = None
        """None where nothing is to be freed: outside a run folder, or after a refusal."""
        self._turn = threading.Lock()

    def start_freeing(self, say: Callable[[str], None]) -> None:
        self._say = say

    def free_earlier(self, name: str, written: str | None) -> None:
        """`written` is the id of the version that has just gone up."""
        self._is_versioned |= written not in (None, "null")
        if self._is_versioned and self._say:
            # The write has succeeded, and what is left now goes with the object's next one.
            with suppress(OSError), self._unless_refused():
                reachable = self._history(name)[0]
                if written in reachable:
                    self._free(name, self._own(name, reachable[reachable.index(written) + 1 :]))

    def delete(self, name: str) -> bool:
        """Whether the object is gone. If not, it needs an ordinary delete."""
        if self._is_versioned and self._say:
            with self._unless_refused():
                reachable, count = self._history(name)
                own = self._own(name, reachable)
                if reachable and len(own) < count:  # or another's version would become the current one
                    self._call("delete_object", name, Key=self._key_of(name))
                # SeaweedFS goes on listing an emptied folder until its null version is deleted.
                self._free(name, own if count else ["null"])
                return True
        return False

    def _history(self, name: str) -> tuple[list[str], int]:
        """The object's versions since it was last deleted, newest first, and how many it has in all."""
        key = self._key_of(name)
        page = self._call("list_object_versions", name, Prefix=key, MaxKeys=_LISTED)
        versions, markers = (
            [entry for entry in page.get(kind, ()) if entry["Key"] == key]
            for kind in ("Versions", "DeleteMarkers")
        )
        has_more = page.get("IsTruncated", False) and page.get("NextKeyMarker", key) == key
        # Versions and markers are listed apart, with times in whole seconds. In doubt a version stays.
        reachable = [
            version["VersionId"]
            for version in versions
            if version["IsLatest"] or all(version["LastModified"] > each["LastModified"] for each in markers)
        ]
        return [] if any(each["IsLatest"] for each in markers) else reachable, len(versions) + has_more

    def _own(self, name: str, versions: list[str]) -> list[str]:
        def is_marked(version: str) -> bool:
            with suppress(FileNotFoundError):
                return bool(
                    mark_of(self._call("head_object", name, Key=self._key_of(name), VersionId=version))
                )
            return False

        return list(takewhile(is_marked, versions))

    def _free(self, name: str, versions: list[str]) -> None:
        for version in reversed(versions):  # the newest last, so that a kill brings no older one back
            with suppress(FileNotFoundError):
                self._call("delete_object", name, Key=self._key_of(name), VersionId=version)

    @contextmanager
    def _unless_refused(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:  # a store that has no listing of versions
            pass
        except S3Error as error:
            if error.is_transient:
                raise
            with self._turn:  # the lease and the checkpoints have a thread each
                say, self._say = self._say, None
            if say:
                say(
                    "The bucket keeps old versions, and this run cannot free its own, so removed checkpoints "
                    "still take up room. Training goes on. Allow s3:ListBucketVersions, s3:GetObjectVersion "
                    "and s3:DeleteObjectVersion, or let a lifecycle rule expire noncurrent versions.\n"
                    f"{error}"
                )
