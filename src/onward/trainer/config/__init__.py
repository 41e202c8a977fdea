"""Reads and checks the trainer's settings."""
