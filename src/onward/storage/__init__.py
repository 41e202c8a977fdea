"""Files of a run folder, on a disk or in an object store, and the lock that admits one writer."""
