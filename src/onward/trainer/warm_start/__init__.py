"""Takes a new run's first weights from other runs and files."""
