"""The logs of a run, its progress output and its trackers."""
