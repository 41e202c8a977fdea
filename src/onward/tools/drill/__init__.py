"""Runs a command undisturbed, then with real kills, and compares the two. Nothing here needs torch."""

from onward.tools.drill.drill import drill

__all__ = ["drill"]
