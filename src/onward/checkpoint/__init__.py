"""Saves, finds, verifies and restores checkpoints."""
