"""Seeded random training scripts, which are killed, edited and compared with an undisturbed twin."""
