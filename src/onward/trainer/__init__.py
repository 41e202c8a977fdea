"""Trains a `Task` from settings, in one loop over `Run.steps`."""
