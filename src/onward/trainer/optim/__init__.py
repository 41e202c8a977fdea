"""Optimizers, learning-rate schedules and the update of one step."""
