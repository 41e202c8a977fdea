"""Files of a run folder, on a disk or in an object store, and the lock that admits one writer."""

from onward.storage.interface import Storage

__all__ = ["Storage"]
