"""A new run's first weights, taken from other runs and files."""
